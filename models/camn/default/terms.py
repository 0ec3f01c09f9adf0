"""The terms that each lexical channel reads from a text."""

import re
import unicodedata
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from models.camn.default.vectors import CAPITALS, WORD_PAIRS, WORDS
from models.text.words import words
from stores.tables.markup import unescape

Terms = dict[str, list[list[str]]]  # by lexical channel and post
# An acronym, a capitalised word or a number, also inside a hashtag such as #PassHR1Now.
CAPITALISED = re.compile(r"[A-ZÀ-ÖØ-Þ]+(?![a-zß-öø-ÿ])|[A-ZÀ-ÖØ-Þ][a-zß-öø-ÿ]+|\d+")


class LexicalChannel(NamedTuple):
    """The settings of one TF-IDF channel."""

    max_terms: int
    idf_power: float  # above 1 where a rare term, such as a bill's name, says most about whom to mention


LEXICAL_CHANNELS = {
    WORDS: LexicalChannel(max_terms=200_000, idf_power=2),
    WORD_PAIRS: LexicalChannel(max_terms=500_000, idf_power=1),
    CAPITALS: LexicalChannel(max_terms=200_000, idf_power=1.5),
}


def terms_of(texts: list[str], channels: Collection[str]) -> Terms:
    posts = [words(text) for text in texts]
    terms = {WORDS: posts, WORD_PAIRS: [_pairs(post) for post in posts]}
    if CAPITALS in channels:
        terms[CAPITALS] = [_capitalised_terms(text) for text in texts]
    return terms


def _capitalised_terms(text: str) -> list[str]:
    """Singly and in pairs. They are mostly the names of bills, places, events and people."""
    found = CAPITALISED.findall(unicodedata.normalize("NFKC", unescape(text)))
    terms = [term.lower() for term in found]
    return terms + _pairs(terms)


def _pairs(terms: list[str]) -> list[str]:
    return [" ".join(pair) for pair in pairwise(terms)]
