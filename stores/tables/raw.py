"""A table's cells before they are cleaned, and how to get them from records or from an Arrow table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from stores.errors import InputError
from stores.tables.columns import WantedColumns, ignored_columns, lookalike
from stores.tables.places import Places

MAX_CELL_CHARACTERS = 1_000_000
BYTE_ORDER_MARK = "\ufeff"  # each of several joined files can start with one

# For each sequence of keys that some record has, the key that holds each wanted column.
Layouts = dict[tuple[str, ...], dict[str, str]]


@dataclass
class RawTable:
    """Holds the wanted columns that a file has, with their cells as written."""

    columns: dict[str, list[Any]]
    places: Places
    header: list[str]  # every column of the file, as spelled there
    ignored: list[str]  # those of them that were not read
    renamed: frozenset[str] = frozenset()  # wanted columns that some records have only under another name

    def lacks(self, name: str) -> bool:
        """Whether the values of this column may be in another one, for all of the rows or for some."""
        if name not in self.columns or name in self.renamed:
            return True
        # A column of empty times would make the split random.
        return name == "created_at" and not any(map(is_filled, self.columns[name]))


def is_filled(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell.lstrip(BYTE_ORDER_MARK).strip())
    return cell is not None


def from_arrow(arrow: pa.Table, wanted: WantedColumns, name: str) -> RawTable:
    columns = {}
    positions = wanted.locate(arrow.column_names, name)
    for column, position in positions.items():
        values = arrow.column(position)
        if pa.types.is_timestamp(values.type):  # nanoseconds have no Python form
            values = values.cast(pa.timestamp("us"), safe=False)
        columns[column] = values.to_pylist()
    ignored = ignored_columns(arrow.column_names, positions)
    return RawTable(columns, Places.of_rows(name, len(arrow)), arrow.column_names, ignored)


def from_records(
    records: Iterable[tuple[int, Mapping[str, Any]]], wanted: WantedColumns, name: str, unit: str
) -> RawTable:
    """Read mappings that each come with their line or row number. A key that a record lacks is an empty cell."""
    columns: dict[str, list[Any]] = {}
    numbers: list[int] = []
    layouts: Layouts = {}
    ignored: dict[str, None] = {}  # an ordered set
    for number, record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, {unit} {number}: expected an object with named fields.")
        keys = tuple(record)
        if keys not in layouts:
            positions = wanted.locate(keys, name)
            layouts[keys] = {column: keys[position] for column, position in positions.items()}
            ignored |= dict.fromkeys(ignored_columns(keys, positions))
            for column in positions:
                columns.setdefault(column, [None] * len(numbers))
        layout = layouts[keys]
        for column, values in columns.items():
            values.append(record[layout[column]] if column in layout else None)
        numbers.append(number)
    header = list(dict.fromkeys(str(key) for keys in layouts for key in keys))
    renamed = frozenset(column for column in columns if _has_second_name(column, layouts))
    return RawTable(columns, Places(name, unit, numbers), header, list(ignored), renamed)


def _has_second_name(column: str, layouts: Layouts) -> bool:
    """Whether a key that looks like this column appears only in the records that lack the column."""
    all_keys: set[str] = set()
    keys_beside_column: set[str] = set()
    for keys, layout in layouts.items():
        all_keys.update(keys)
        if column in layout:
            keys_beside_column.update(keys)
    return lookalike(column, map(str, all_keys - keys_beside_column)) is not None
