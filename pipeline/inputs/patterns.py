"""Wildcards and braces in what `--images` names, alike on a disk and in an object store."""

import re
from collections.abc import Callable

import bracex

from stores.errors import InputError

MAX_NAMES = 1_000_000
_WILDCARD = re.compile(r"[*?[]")
_BRACES = re.compile(r"\{.*(,|\.\.).*\}")


def has_wildcard(text: str) -> bool:
    return bool(_WILDCARD.search(text))


def is_pattern(text: str) -> bool:
    return has_wildcard(text) or bool(_BRACES.search(text))


def split(pattern: str, is_folder: Callable[[str], bool]) -> tuple[str, list[str]]:
    """The folder before the first wildcard or brace, and what follows it, once for each choice in braces.

    A folder that exists, such as `crawl [2024]`, stands for itself.
    """
    folder, rest = "", pattern
    while "/" in rest:
        name, _, after = rest.partition("/")
        if (has_wildcard(name) or "{" in name) and not is_folder(folder + name):
            break
        folder, rest = f"{folder}{name}/", after
    try:
        return folder, bracex.expand(rest, keep_escapes=True, limit=MAX_NAMES)
    except bracex.ExpansionLimitException:
        raise InputError(f"The braces in {pattern} make over {MAX_NAMES:,} names. Use a * instead.") from None
