"""Splits a post into tokens that know their character offsets."""

import re
from typing import NamedTuple

TOKEN = re.compile(
    r"https?://\S+|www\.\S+|@\w+"  # links and handles are single tokens, so that no noun is found inside one
    r"|n['’]t\b|['’](?:s|m|d|ll|re|ve)\b"  # clitics
    r"|(?:(?!n['’]t\b)\w)+"  # a word, up to any "n't"
    r"|\S",
    re.IGNORECASE,
)


class Span(NamedTuple):
    """A piece of a post, as written, and its character offset."""

    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokenize(text: str) -> list[Span]:
    """Words, clitics and punctuation, split as GloVe's vocabularies are: "do", "n't", "#", "bike"."""
    return [Span(match.group(), match.start()) for match in TOKEN.finditer(text)]


def normalise(word: str) -> str:
    return word.lower().replace("’", "'")
