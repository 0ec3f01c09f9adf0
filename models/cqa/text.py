"""A question's text as plain words: no HTML, a token for each link, Japanese split by Janome."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any

from models.text.words import URL, words
from stores.tables import Table
from stores.tables.markup import unescape, without_tags

MAX_CHARACTERS = 6000  # of a question, after its markup is gone; more is mostly pasted logs

_JAPANESE = re.compile(r"([\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff]+)")


def clean(text: str) -> str:
    text = URL.sub(" <url> ", unicodedata.normalize("NFKC", unescape(without_tags(text))))
    return " ".join(text.split())[:MAX_CHARACTERS]


def split(text: str) -> list[str]:
    """The words of a cleaned text."""
    parts = _JAPANESE.split(text)  # the odd ones are Japanese
    return [word for i, part in enumerate(parts) for word in (_split_japanese(part) if i % 2 else words(part))]


def question_texts(table: Table) -> tuple[list[str], list[str]]:
    """Each question's cleaned title, and its title and text together, which stands in for a missing title."""
    titles = list(map(clean, table["title"])) if "title" in table else [""] * len(table)
    wholes = [f"{title} {clean(text)}".strip() for title, text in zip(titles, table["text"], strict=True)]
    return [title or whole for title, whole in zip(titles, wholes, strict=True)], wholes


@lru_cache(maxsize=200_000)  # Janome is slow, and a refit splits the same texts again
def _split_japanese(run: str) -> tuple[str, ...]:
    return tuple(_janome().tokenize(run))


@cache
def _janome() -> Any:
    from janome.tokenizer import Tokenizer  # loads a dictionary, so only when there is Japanese

    return Tokenizer(wakati=True)
