"""Cells that hold several names joined by something other than |, which only the whole column shows."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from stores.errors import InputError
from stores.tables import cells
from stores.tables.mentions import handles
from stores.tables.raw import Raw
from stores.tables.table import Places

JOINING_WORDS = frozenset([">", "&", "/", "-"])  # a column with "Home & Garden" has spaces within its names


def refuse_joined_handles(mentions: list[list[str]], texts: list[str], places: Places) -> None:
    """A name may hold a space, but not if its parts are handles of the same post."""
    for row, users in enumerate(mentions):
        for user in users:
            if " " in user and set(user.split()) <= set(handles(texts[row])):
                raise InputError(f"{places[row]}, column mentions: {user[:80]!r} is several users. Join them with |.")


def keep_brackets(categories: list[list[str]], written: list[Any]) -> list[list[str]]:
    """`[meta]` alone is no list if another cell, such as `[meta]|bug`, shows that the brackets belong to the name."""
    names = {path for paths in categories for path in paths if path.startswith("[")}
    return [
        [cell.strip()] if isinstance(cell, str) and cell.strip() in names else paths
        for cell, paths in zip(written, categories, strict=True)
    ]


def refuse_joined_categories(categories: list[list[str]], raw: Raw) -> None:
    """A name may hold a comma. It is a list if its pieces turn up in other names too, and no cell has a |."""
    if _shows_lists(categories, raw.columns["categories"]):
        return
    rows = {name: row for row, paths in enumerate(categories) for path in paths for name in path.split(" > ")}
    pieces = {name: set(re.split(r"\s*[,;]\s*", name)) for name in rows}
    uses = Counter(piece for found in pieces.values() for piece in found)
    shared = {piece for piece, count in uses.items() if count > 1}
    joined = [name for name, found in pieces.items() if len(found) > 1 and (";" in name or found & shared)]
    if joined:
        raise InputError(
            f"{raw.places[rows[joined[0]]]}, column categories: {joined[0][:80]!r} looks like several categories. "
            "Join them with |, or end the cell with | if it is one."
        )


def refuse_spaced_names(column: str, lists: list[list[str]], raw: Raw) -> None:
    """A name may hold spaces. They part several names if most of the words between them are names.

    A word is one if it also stands alone, if it is a lower-case tag that comes both first and last, or if it is a user
    with a digit or an underscore.
    """
    written = raw.columns[column]
    if _shows_lists(lists, written) or any(isinstance(cell, str) and cells.QUOTED_LIST.match(cell) for cell in written):
        return
    rows = {names[0]: row for row, names in reversed(list(enumerate(lists))) if names}
    spaced = {name: name.split() for name in rows if " " in name}
    if any(not JOINING_WORDS.isdisjoint(words) for words in spaced.values()):
        return
    firsts, lasts = ({words[end] for words in spaced.values()} for end in (0, -1))
    whole = rows.keys() | {word for word in firsts & lasts if word.islower()}

    def is_a_name(word: str) -> bool:
        return word in whole or (column != "categories" and re.search(r"[\d_]", word) is not None)

    shares = {name: sum(map(is_a_name, words)) / len(words) for name, words in spaced.items()}
    if sum(shares.values()) > len(shares) / 2:
        name = max(shares, key=lambda name: (shares[name], -rows[name]))
        raise InputError(
            f"{raw.places[rows[name]]}, column {column}: {name[:80]!r} looks like several {column} with spaces "
            "between them. Join them with |, or end the cell with | if it is one."
        )


def _shows_lists(lists: list[list[str]], written: list[Any]) -> bool:
    """Whether some cell is a list in a form that we know, so that no other form is to be expected."""
    is_joined = any("|" in cell if isinstance(cell, str) else isinstance(cell, Iterable) for cell in written)
    return is_joined or any(len(names) > 1 for names in lists)
