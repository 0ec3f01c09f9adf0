"""Turns a table's raw cells into clean, typed columns."""

from collections.abc import Callable
from functools import lru_cache
from types import NoneType
from typing import Any

import pyarrow as pa

from stores.errors import InputError
from stores.tables import cells, list_checks
from stores.tables.mentions import handles
from stores.tables.pictures import ImageCellParser
from stores.tables.raw import RawTable
from stores.tables.schema import ARROW_TYPES, KINDS, Role
from stores.tables.table import Table
from stores.tables.times import time_parser

CellParser = Callable[[Any], Any]

PARSERS: dict[Role, CellParser] = {
    "id": cells.identifier,
    "user": cells.user,
    "users": cells.users,
    "text": cells.text,
    "word": cells.word,
    "label": cells.label,
    "categories": cells.categories,
    "offset": cells.offset,
}
LIST_ROLES = ("users", "categories")
CACHED_CELLS = 1 << 17


def parse_table(kind: str, raw: RawTable, format: str = "table") -> Table:
    """Clean every cell. Posts with no `mentions` column get one from their texts."""
    roles = KINDS[kind].columns
    images = ImageCellParser()
    columns = {}
    for name, role in roles.items():
        if name in raw.columns:
            parse = images.parse if name == "image" else _cell_parser(role, raw.columns[name])
            columns[name] = _parse_column(raw, name, parse, is_required=name in KINDS[kind].required)

    if "mentions" in columns:
        list_checks.refuse_joined_handles(columns["mentions"], columns["text"], raw.places)
    if "categories" in columns:
        columns["categories"] = list_checks.keep_brackets(columns["categories"], raw.columns["categories"])
        list_checks.refuse_joined_categories(columns["categories"], raw)
    for name, values in columns.items():
        if roles[name] in LIST_ROLES:
            list_checks.refuse_spaced_names(name, values, raw)

    if kind == "posts" and "mentions" not in columns:
        columns["mentions"] = [handles(text) for text in columns["text"]]
    arrays = {name: pa.array(values, ARROW_TYPES[roles[name]]) for name, values in columns.items()}
    return Table(kind, pa.table(arrays), raw.places, format, images.attached)


def _cell_parser(role: Role, column: list[Any]) -> CellParser:
    if role == "time":
        return time_parser(column)
    is_all_text = role in LIST_ROLES and set(map(type, column)) <= {str, NoneType}
    if is_all_text:  # a list that is written as text is slow to parse, and most such cells repeat
        return lru_cache(CACHED_CELLS)(PARSERS[role])
    return PARSERS[role]


def _parse_column(raw: RawTable, name: str, parse: CellParser, is_required: bool) -> list[Any]:
    values: list[Any] = []
    try:
        for cell in raw.columns[name]:
            value = parse(cell)
            if value is None and is_required and not cells.is_deleted_user(cell):
                raise ValueError("the cell is empty. Fill it in or delete the row")
            values.append(value)
    except ValueError as error:
        failed_row = len(values)
        raise InputError(f"{raw.places[failed_row]}, column {name}: {error}.") from None
    return values
