"""Finds a pair's possessee in the text of its post, in any letter case."""

import re

from stores.tables.markup import TAG


def is_at(text: str, possessee: str, start: int) -> bool:
    return re.compile(re.escape(possessee), re.IGNORECASE).match(text, start) is not None


def first_mention(text: str, possessee: str) -> int | None:
    """The offset at which the possessee first stands as a whole word, or failing that inside a word."""
    text = TAG.sub(lambda tag: " " * len(tag[0]), text)  # not the "card" of <span class="h-card">
    pattern = re.escape(possessee)
    whole_word = re.search(rf"(?<!\w){pattern}(?!\w)", text, re.IGNORECASE)
    found = whole_word or re.search(pattern, text, re.IGNORECASE)
    return found.start() if found else None
