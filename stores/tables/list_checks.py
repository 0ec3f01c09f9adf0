"""Finds cells that join several names by something other than |. Often only the whole column shows this."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from stores.errors import InputError
from stores.tables import cells
from stores.tables.mentions import handles
from stores.tables.places import Places
from stores.tables.raw import RawTable

JOINING_WORDS = frozenset([">", "&", "/", "-"])  # a column with "Home & Garden" has spaces within its names
_REMEDY = "Join them with |, or end the cell with | if it is one."


def keep_brackets(categories: list[list[str]], written: list[Any]) -> list[list[str]]:
    """`[meta]` alone is no list if another cell, such as `[meta]|bug`, shows that the brackets belong to the name."""
    bracketed_names = {path for paths in categories for path in paths if path.startswith("[")}
    corrected = []
    for cell, paths in zip(written, categories, strict=True):
        is_one_name = isinstance(cell, str) and cell.strip() in bracketed_names
        corrected.append([cell.strip()] if is_one_name else paths)
    return corrected


def refuse_joined_handles(mentions: list[list[str]], texts: list[str], places: Places) -> None:
    """A name may hold a space, but not if its words are handles of the same post."""
    for row, users in enumerate(mentions):
        for user in users:
            if " " in user and set(user.split()) <= set(handles(texts[row])):
                raise InputError(
                    f"{places[row]}, column mentions: {cells.quoted(user)} is several users. Join them with |."
                )


def refuse_joined_categories(categories: list[list[str]], raw: RawTable) -> None:
    """A name may hold a comma. It is a list if its pieces are in other names too, or if it has a semicolon."""
    if _has_known_lists(categories, raw.columns["categories"]):
        return
    row_of_name = {}
    for row, paths in enumerate(categories):
        for path in paths:
            for name in path.split(" > "):
                row_of_name[name] = row
    pieces_of_name = {name: set(re.split(r"\s*[,;]\s*", name)) for name in row_of_name}
    uses = Counter(piece for pieces in pieces_of_name.values() for piece in pieces)
    for name, pieces in pieces_of_name.items():
        shares_a_piece = any(uses[piece] > 1 for piece in pieces)
        if len(pieces) > 1 and (shares_a_piece or ";" in name):
            raise InputError(
                f"{raw.places[row_of_name[name]]}, column categories: {cells.quoted(name)} looks like several "
                f"categories. {_REMEDY}"
            )


def refuse_spaced_names(column: str, lists: list[list[str]], raw: RawTable) -> None:
    """A name may hold spaces. They separate several names if, over the column, most of the words are names."""
    written = raw.columns[column]
    if _has_known_lists(lists, written) or any(map(_is_quoted_list, written)):
        return
    first_row_of_name: dict[str, int] = {}
    for row, names in enumerate(lists):
        if names:
            first_row_of_name.setdefault(names[0], row)
    shares = _shares_of_words_that_are_names(list(first_row_of_name), are_users=column != "categories")
    if sum(shares.values()) > len(shares) / 2:
        name = max(shares, key=lambda name: shares[name])
        raise InputError(
            f"{raw.places[first_row_of_name[name]]}, column {column}: {cells.quoted(name)} looks like several "
            f"{column} with spaces between them. {_REMEDY}"
        )


def _shares_of_words_that_are_names(names: list[str], are_users: bool) -> dict[str, float]:
    """For each name with a space, the share of its words that seem to be names themselves.

    A word seems to be one if it also stands alone, if it is a lower-case tag that comes both first and last, or if it
    is a user with a digit or an underscore.
    """
    words_of_name = {name: name.split() for name in names if " " in name}
    if any(JOINING_WORDS.intersection(words) for words in words_of_name.values()):
        return {}
    first_words = {words[0] for words in words_of_name.values()}
    last_words = {words[-1] for words in words_of_name.values()}
    known_names = set(names) | {word for word in first_words & last_words if word.islower()}

    def is_a_name(word: str) -> bool:
        return word in known_names or (are_users and re.search(r"[\d_]", word) is not None)

    return {name: sum(map(is_a_name, words)) / len(words) for name, words in words_of_name.items()}


def _has_known_lists(lists: list[list[str]], written: list[Any]) -> bool:
    """Whether some cell is a list in a form that pool5 reads, so that no other form is to be expected."""
    return any(map(_is_list, written)) or any(len(names) > 1 for names in lists)


def _is_list(cell: Any) -> bool:
    if isinstance(cell, str):
        return "|" in cell
    return isinstance(cell, Iterable)


def _is_quoted_list(cell: Any) -> bool:
    return isinstance(cell, str) and cells.QUOTED_LIST_START.match(cell) is not None
