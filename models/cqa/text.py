"""Cleaning a question's text and splitting it into words."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any, NamedTuple

from models.text.words import URL, words
from stores.tables import Table
from stores.tables.markup import unescape, without_tags

MAX_CHARACTERS = 6000  # of a question, after its markup is gone; more is mostly pasted logs

_JAPANESE = re.compile(r"([\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff]+)")


class QuestionTexts(NamedTuple):
    """The cleaned texts of a table's questions."""

    titles: list[str]  # a question without a title has its whole text here
    wholes: list[str]  # the title and the text together


def clean(text: str) -> str:
    """The text without HTML, in Unicode's NFKC form, and with `<url>` for each link."""
    text = unescape(without_tags(text))
    text = unicodedata.normalize("NFKC", text)
    text = URL.sub(" <url> ", text)
    return " ".join(text.split())[:MAX_CHARACTERS]


def split(text: str) -> list[str]:
    """The words of a cleaned text."""
    all_words: list[str] = []
    for number, part in enumerate(_JAPANESE.split(text)):
        is_japanese = number % 2 == 1  # the pattern's group comes back between the other parts
        all_words += _split_japanese(part) if is_japanese else words(part)
    return all_words


def question_texts(table: Table) -> QuestionTexts:
    titles = list(map(clean, table["title"])) if "title" in table else [""] * len(table)
    wholes = [f"{title} {clean(text)}".strip() for title, text in zip(titles, table["text"], strict=True)]
    titles = [title or whole for title, whole in zip(titles, wholes, strict=True)]
    return QuestionTexts(titles, wholes)


@lru_cache(maxsize=200_000)  # Janome is slow, and a refit splits the same texts again
def _split_japanese(text: str) -> tuple[str, ...]:
    return tuple(_janome().tokenize(text))


@cache
def _janome() -> Any:
    from janome.tokenizer import Tokenizer  # loads a dictionary, so only when there is Japanese

    return Tokenizer(wakati=True)
