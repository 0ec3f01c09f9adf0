"""One cell to one clean value. Each function raises ValueError with the cause and the remedy."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from stores.tables.raw import MAX_CELL_CHARACTERS
from stores.tables.schema import Role

# How R, pandas, databases and spreadsheets write an empty cell.
EMPTY_MARKS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"])
SPREADSHEET_ERRORS = frozenset(["#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#ERROR!"])
SCIENTIFIC = re.compile(r"\d([.,]\d+[eE]\+?|[eE]\+)\d+")
WHOLE_WITH_POINT = re.compile(r"(\d+)\.0+")
ANGLED_TAGS = re.compile(r"(<[^<>]+>)+")  # as Stack Exchange exports them
# An item of a list as JSON, Python or numpy writes it: quoted, a number, or empty.
LITERAL = re.compile(
    r"""(?<![^\s,])(?:u?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(-?\d[\d.eE+]*)|None|null|nan|NaN)(?![^\s,])"""
)
QUOTED_LIST = re.compile(r"""\s*\[\s*u?['"]""")
OPENING_QUOTE = re.compile(r"""(?:^|[\[({,])\s*['"]""")
NOBODY = frozenset(["[deleted]", "[removed]"])  # what Reddit shows in place of a user
USER_SIGN = re.compile(r"^(@|/?u/)")


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in EMPTY_MARKS
    return cell is None or (isinstance(cell, float) and cell != cell)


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
    if SCIENTIFIC.fullmatch(value) or (isinstance(cell, float) and abs(cell) >= 2**53):
        raise ValueError(
            f"{value} is an id that was rounded to a number, as spreadsheets do, and its digits "
            "are lost. Export again from the original data, with this column as text"
        )
    return _without_point(value) or None


def user(cell: Any) -> str | None:
    return _user(cell if isinstance(cell, str) else identifier(cell) or "")


@lru_cache(maxsize=1 << 17)  # names repeat
def _user(cell: str) -> str | None:
    name = unicodedata.normalize("NFKC", identifier(cell) or "")
    if not name.isprintable():  # a copied handle often brings direction marks along
        name = "".join(filter(str.isprintable, " ".join(name.split())))
    name = USER_SIGN.sub("", name.strip().lower()).rstrip(".").strip()
    return None if name in NOBODY else name or None


def is_nobody(cell: Any) -> bool:
    return isinstance(cell, str) and USER_SIGN.sub("", cell.strip().lower()) in NOBODY


def users(cell: Any) -> list[str]:
    names = [] if is_nobody(cell) else items(cell)
    is_bare = isinstance(cell, str) and not QUOTED_LIST.match(cell) and not SCIENTIFIC.fullmatch(cell)
    is_spaced_list = is_bare and re.fullmatch(r"\[\s*[^\s,|\]]+(\s+[^\s,|\]]+)+\s*\]", cell.strip())  # as Go prints one
    if is_spaced_list or (is_bare and any(re.search(r"[,;]|\S\s+(@|/?u/)", name) for name in names)):
        raise ValueError(f"{cell[:80]!r} looks like several users. Join them with |")
    return _distinct(map(user, names))


def categories(cell: Any) -> list[str]:
    if isinstance(cell, str) and ANGLED_TAGS.fullmatch(cell.strip()):
        cell = cell.strip()[1:-1].split("><")
    paths = (unicodedata.normalize("NFC", text(item)).split(">") for item in items(cell))
    return _distinct(" > ".join(" ".join(name.split()) for name in path if name.strip()) for path in paths)


def offset(cell: Any) -> int | None:
    if is_empty(cell):
        return None
    value = _without_point(text(cell).strip())
    if not value.isdecimal() or int(value) > MAX_CELL_CHARACTERS:
        raise ValueError(f"{value[:80]!r} is not a character offset. Give a whole number from 0")
    return int(value)


def _without_point(value: str) -> str:
    whole = WHOLE_WITH_POINT.fullmatch(value)
    return whole[1] if whole else value


def items(cell: Any) -> list[Any]:
    if isinstance(cell, list | tuple | np.ndarray):
        return list(cell)
    if is_empty(cell):
        return []
    if not isinstance(cell, str):
        return [cell]
    value = text(cell).strip()
    if not (value.startswith("[") and value.endswith("]")):
        return value.split("|")
    inner = value[1:-1]
    if not LITERAL.sub("", inner).replace(",", "").strip():
        return [_unquoted(quoted) if quoted else number for quoted, number in LITERAL.findall(inner)]
    if OPENING_QUOTE.search(inner):
        raise ValueError(f"{value[:80]!r} is not a flat list of names. Join the names with |")
    if "]" in inner:  # the brackets belong to the names
        return value.split("|")
    return inner.split("|" if "|" in inner else ",")  # as Spark and Java print a list


def _unquoted(item: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    for decode in (json.loads, ast.literal_eval):  # JSON first, as only it joins the halves of an emoji
        with suppress(ValueError, SyntaxError):
            return decode(item)
    raise ValueError(f"{item[:80]} has a broken escape. Write the names plainly, joined with |")


def _distinct(values: Any) -> list[str]:
    return list(dict.fromkeys(filter(None, values)))


PARSERS: dict[Role, Callable[[Any], Any]] = {
    "id": identifier,
    "user": user,
    "users": users,
    "text": text,
    "word": word,
    "label": label,
    "categories": categories,
    "offset": offset,
}
