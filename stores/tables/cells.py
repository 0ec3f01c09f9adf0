"""Functions that each clean one cell. They raise ValueError with the cause and the remedy."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

import numpy as np

from stores.tables.raw import MAX_CELL_CHARACTERS

QUOTED_CHARACTERS = 80  # the most of a cell that a message repeats
LARGEST_EXACT_FLOAT = 2**53
# How R, pandas, databases and spreadsheets write an empty cell.
EMPTY_MARKS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"])
SPREADSHEET_ERRORS = frozenset(["#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#ERROR!"])
DELETED_USERS = frozenset(["[deleted]", "[removed]"])  # what Reddit shows in place of a user

SCIENTIFIC_NUMBER = re.compile(r"\d([.,]\d+[eE]\+?|[eE]\+)\d+")  # 1.2E+18
QUOTED_LIST_START = re.compile(r"""\s*\[\s*u?['"]""")  # ["a", "b"]
_WHOLE_NUMBER_WITH_POINT = re.compile(r"(\d+)\.0+")
_ANGLED_TAGS = re.compile(r"(<[^<>]+>)+")  # <a><b>, as Stack Exchange exports them
_SPACED_LIST = re.compile(r"\[\s*[^\s,|\]]+(\s+[^\s,|\]]+)+\s*\]")  # [a b], as Go prints a list
# An item of a list as JSON, Python or numpy writes it. It stands between spaces or commas.
_LITERAL_ITEM = re.compile(
    r"(?<![^\s,])(?:"
    r"""u?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # a quoted string
    r"|(-?\d[\d.eE+]*)"  # a number
    r"|None|null|nan|NaN"
    r")(?![^\s,])"
)
_OPENING_QUOTE = re.compile(r"""(?:^|[\[({,])\s*['"]""")
_USER_PREFIX = re.compile(r"^(@|/?u/)")
_SECOND_USER = re.compile(r"[,;]|\S\s+(@|/?u/)")  # within what should be one name
_TYPES_WITH_NAN = (float, np.floating, datetime, np.datetime64)  # pandas's NaT is a datetime


def quoted(value: str) -> str:
    """The start of a value, for an error message."""
    return repr(value[:QUOTED_CHARACTERS])


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in EMPTY_MARKS
    if isinstance(cell, _TYPES_WITH_NAN):
        return bool(cell != cell)  # only NaN and NaT differ from themselves
    return cell is None


def text(cell: Any) -> str:
    if not isinstance(cell, str):
        if isinstance(cell, list | dict | bytes | np.ndarray):
            raise ValueError(f"expected text, found a {type(cell).__name__}. Store it as a string")
        return "" if is_empty(cell) else str(cell)
    if len(cell) > MAX_CELL_CHARACTERS:
        raise ValueError(f"longer than {MAX_CELL_CHARACTERS:,} characters. Shorten it")
    if cell in SPREADSHEET_ERRORS:
        raise ValueError(f"a spreadsheet replaced the value with {cell}. Export again from the original data")
    # A post cut in the middle of an emoji has half a surrogate pair, which UTF-8 cannot hold.
    return cell if cell.isascii() else cell.encode(errors="replace").decode()


def word(cell: Any) -> str | None:
    return None if is_empty(cell) else text(cell).strip()


def label(cell: Any) -> str | None:
    return None if is_empty(cell) else text(cell).strip().lower()


def identifier(cell: Any) -> str | None:
    value = text(cell).strip()
    if isinstance(cell, str) and value.isalnum():  # as nearly all ids are
        return value
    is_inexact_float = isinstance(cell, float) and abs(cell) >= LARGEST_EXACT_FLOAT
    if is_inexact_float or SCIENTIFIC_NUMBER.fullmatch(value):
        raise ValueError(
            f"{value} is an id that was rounded to a number, as spreadsheets do, and its digits "
            "are lost. Export again from the original data, with this column as text"
        )
    return _without_decimal_point(value) or None


def offset(cell: Any) -> int | None:
    if is_empty(cell):
        return None
    value = _without_decimal_point(text(cell).strip())
    if not value.isdecimal() or int(value) > MAX_CELL_CHARACTERS:
        raise ValueError(f"{quoted(value)} is not a character offset. Give a whole number from 0")
    return int(value)


def _without_decimal_point(value: str) -> str:
    """`12.0` becomes `12`. pandas writes whole numbers so when their column has an empty cell."""
    whole_number = _WHOLE_NUMBER_WITH_POINT.fullmatch(value)
    return whole_number[1] if whole_number else value


def user(cell: Any) -> str | None:
    """A user's name in lower case, without its `@` or `u/`. None for an empty cell or a deleted user."""
    if not isinstance(cell, str):
        cell = identifier(cell) or ""
    return _user_name(cell)


@lru_cache(maxsize=1 << 17)  # names repeat
def _user_name(cell: str) -> str | None:
    name = unicodedata.normalize("NFKC", identifier(cell) or "")
    if not name.isprintable():  # a copied handle often brings direction marks along
        name = "".join(filter(str.isprintable, _with_single_spaces(name)))
    name = _USER_PREFIX.sub("", name.strip().lower())
    name = name.rstrip(".").strip()
    if not name or name in DELETED_USERS:
        return None
    return name


def is_deleted_user(cell: Any) -> bool:
    return isinstance(cell, str) and _USER_PREFIX.sub("", cell.strip().lower()) in DELETED_USERS


def users(cell: Any) -> list[str]:
    if is_deleted_user(cell):
        return []
    names = items(cell)
    if isinstance(cell, str) and _has_other_separator(cell, names):
        raise ValueError(f"{quoted(cell)} looks like several users. Join them with |")
    return distinct(map(user, names))


def _has_other_separator(cell: str, names: list[str]) -> bool:
    """Whether the cell seems to join users with commas, semicolons or spaces."""
    if QUOTED_LIST_START.match(cell) or SCIENTIFIC_NUMBER.fullmatch(cell):
        return False
    return bool(_SPACED_LIST.fullmatch(cell.strip())) or any(map(_SECOND_USER.search, names))


def categories(cell: Any) -> list[str]:
    """The distinct category paths in a cell, each written as `Parent > Child`."""
    if isinstance(cell, str) and _ANGLED_TAGS.fullmatch(cell.strip()):
        cell = cell.strip()[1:-1].split("><")
    return distinct(map(_category_path, items(cell)))


def _category_path(item: Any) -> str:
    levels = unicodedata.normalize("NFC", text(item)).split(">")
    return " > ".join(_with_single_spaces(level) for level in levels if level.strip())


def items(cell: Any) -> list[Any]:
    """The items of a list. A cell of text may join them with |, or hold a list as a program prints one."""
    if isinstance(cell, list | tuple | np.ndarray):
        return list(cell)
    if is_empty(cell):
        return []
    if not isinstance(cell, str):
        return [cell]
    value = text(cell).strip()
    if value.startswith("[") and value.endswith("]"):
        return _bracketed_items(value)
    return value.split("|")


def _bracketed_items(value: str) -> list[str]:
    inner = value[1:-1]
    text_between_literals = _LITERAL_ITEM.sub("", inner).replace(",", "").strip()
    if not text_between_literals:
        return [_unquoted(string) if string else number for string, number in _LITERAL_ITEM.findall(inner)]
    if _OPENING_QUOTE.search(inner):
        raise ValueError(f"{quoted(value)} is not a flat list of names. Join the names with |")
    if "]" in inner:  # the brackets belong to the names
        return value.split("|")
    return inner.split("|" if "|" in inner else ",")  # as Spark and Java print a list


def _unquoted(string: str) -> str:
    if "\\" not in string:
        return string[1:-1]
    for decode in (json.loads, ast.literal_eval):  # JSON first, as only it joins the halves of an emoji
        with suppress(ValueError, SyntaxError):
            return decode(string)
    raise ValueError(f"{string[:QUOTED_CHARACTERS]} has a broken escape. Write the names plainly, joined with |")


def _with_single_spaces(value: str) -> str:
    return " ".join(value.split())


def distinct(values: Iterable[str | None]) -> list[str]:
    """The values that are not empty, each once, in order."""
    return list(dict.fromkeys(filter(None, values)))
