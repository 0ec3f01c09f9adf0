"""The terms that each lexical channel reads from a text."""

from itertools import pairwise
from typing import NamedTuple

from models.camn.default.vectors import WORD_PAIRS, WORDS
from models.text.words import words

Terms = dict[str, list[list[str]]]  # by lexical channel and post


class LexicalChannel(NamedTuple):
    """The settings of one TF-IDF channel."""

    max_terms: int
    idf_power: float  # above 1, as a rare word such as a bill's name says most about whom to mention


LEXICAL_CHANNELS = {
    WORDS: LexicalChannel(max_terms=200_000, idf_power=2),
    WORD_PAIRS: LexicalChannel(max_terms=500_000, idf_power=1),
}


def terms_of(texts: list[str]) -> Terms:
    posts = [words(text) for text in texts]
    return {WORDS: posts, WORD_PAIRS: [_pairs(post) for post in posts]}


def _pairs(terms: list[str]) -> list[str]:
    return [" ".join(pair) for pair in pairwise(terms)]
