"""Where a pair's possessee is in its post's text."""

import re

from stores.tables.markup import TAG


def is_at(text: str, possessee: str, start: int) -> bool:
    return re.compile(re.escape(possessee), re.I).match(text, start) is not None


def first_mention(text: str, possessee: str) -> int | None:
    """What a pair with no start means: the possessee as a whole word, or failing that inside one."""
    text = TAG.sub(lambda tag: " " * len(tag[0]), text)  # not the "card" of <span class="h-card">
    literal = re.escape(possessee)
    found = re.search(rf"(?<!\w){literal}(?!\w)", text, re.I) or re.search(literal, text, re.I)
    return found.start() if found else None
