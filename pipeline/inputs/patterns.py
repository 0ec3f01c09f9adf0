"""Expanding the wildcards and braces in `--images`. `remote/objects.py` does so for object stores."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator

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
    """The folder before the first wildcard or brace, and the rest of the pattern, once for each choice in braces.

    A folder that exists, such as `crawl [2024]`, is no pattern.
    """
    folder = ""
    rest = pattern
    while "/" in rest:
        name, _, after = rest.partition("/")
        looks_like_a_pattern = has_wildcard(name) or "{" in name
        if looks_like_a_pattern and not is_folder(folder + name):
            break
        folder += f"{name}/"
        rest = after
    try:
        return folder, bracex.expand(rest, keep_escapes=True, limit=MAX_NAMES)
    except bracex.ExpansionLimitException:
        raise InputError(f"The braces in {pattern} make over {MAX_NAMES:,} names. Use a * instead.") from None


def expand_on_disk(given: str) -> tuple[str, Iterable[str]]:
    """The folder that a file name or a pattern starts from, and the paths that it matches there."""
    if os.path.lexists(given):
        return os.path.dirname(given), [os.path.basename(given)]
    if not is_pattern(given):
        raise InputError(f"{given} does not exist. Check --images, and that its disk is mounted.")
    folder, choices = split(given, os.path.isdir)
    return folder, _matches(given, folder, choices)


def _matches(pattern: str, folder: str, choices: Iterable[str]) -> Iterator[str]:
    has_matched = False
    for choice in choices:
        if os.path.lexists(folder + choice):
            names: Iterable[str] = [choice]
        elif has_wildcard(choice):
            names = glob.iglob(choice.lstrip("/"), root_dir=folder or ".", recursive=True)
        else:
            raise InputError(f"{folder}{choice} does not exist, and {pattern} names it.")
        for name in names:
            has_matched = True
            yield name
    if not has_matched:
        raise InputError(f"No file matches {pattern}.")
