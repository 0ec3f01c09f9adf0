"""Unchecked columns, gathered from records, from an Arrow table, or from rows under a header."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import digits
from typing import Any

import numpy as np
import pyarrow as pa

from stores.errors import InputError
from stores.tables.columns import Wanted, lookalike, plain, unused
from stores.tables.table import Places

MAX_CELL_CHARACTERS = 1_000_000
HEADER_SEARCH_LINES = 50
LONGEST_COLUMN_NAME = 60


@dataclass
class Raw:
    """The wanted columns that a file has, unchecked."""

    columns: dict[str, list[Any]]
    places: Places
    header: list[str]  # every column of the file, as spelled there
    ignored: list[str]  # those of them that were not read
    renamed: frozenset[str] = frozenset()  # wanted columns that some records have only under another name

    def lacks(self, name: str) -> bool:
        """Whether some rows' values for a column may be in another one. Empty times would make the split random."""
        is_empty_time = name == "created_at" and not any(map(is_filled, self.columns.get(name, ())))
        return name not in self.columns or name in self.renamed or is_empty_time


def from_records(records: Iterable[tuple[int, Mapping[str, Any]]], wanted: Wanted, name: str, unit: str) -> Raw:
    """Columns from numbered mappings. A key that a record lacks is an empty cell."""
    columns: dict[str, list[Any]] = {}
    numbers: list[int] = []
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    ignored: dict[str, None] = {}
    for number, record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, {unit} {number}: expected an object with named fields.")
        keys = tuple(record)
        if keys not in layouts:
            positions = wanted.locate(keys, name)
            layouts[keys] = {column: keys[i] for column, i in positions.items()}
            ignored |= dict.fromkeys(unused(keys, positions))
            for column in layouts[keys]:
                columns.setdefault(column, [None] * len(numbers))
        layout = layouts[keys]
        for column, values in columns.items():
            values.append(record[layout[column]] if column in layout else None)
        numbers.append(number)
    header = list(dict.fromkeys(str(key) for keys in layouts for key in keys))
    renamed = [column for column in columns if lookalike(column, _only_without(column, layouts))]
    return Raw(columns, Places(name, unit, numbers), header, list(ignored), frozenset(renamed))


def _only_without(column: str, layouts: dict[tuple[str, ...], dict[str, str]]) -> set[str]:
    """The keys that appear only in records that lack this column."""
    beside = {key for keys, layout in layouts.items() if column in layout for key in keys}
    return {str(key) for keys in layouts for key in keys if key not in beside}


def from_arrow(arrow: pa.Table, wanted: Wanted, name: str) -> Raw:
    columns = {}
    positions = wanted.locate(arrow.column_names, name)
    for column, position in positions.items():
        values = arrow.column(position)
        if pa.types.is_timestamp(values.type):  # nanoseconds have no Python form
            values = values.cast(pa.timestamp("us"), safe=False)
        columns[column] = values.to_pylist()
    places = Places(name, "row", np.arange(1, len(arrow) + 1))
    return Raw(columns, places, arrow.column_names, unused(arrow.column_names, positions))


class Rows:
    """Gathers rows of cells under a header. Files that were joined bring further headers, in any order and case."""

    def __init__(self, header: Sequence[Any], wanted: Wanted, name: str, unit: str) -> None:
        self.wanted = wanted
        self.name = name
        self.unit = unit
        self.numbers: list[int] = []
        self.ignored: dict[str, None] = {}
        self._adopt(header)
        self.columns: dict[str, list[Any]] = {column: [] for column in self.positions}

    def is_data(self, row: Sequence[Any], number: int) -> bool:
        """Whether the row is neither empty nor a header. A header is followed from here on."""
        if row == self.header or not any(map(is_filled, row)):
            return False
        words = [
            cell
            for cell in row
            if isinstance(cell, str) and len(cell) <= LONGEST_COLUMN_NAME and cell[:1] not in digits
        ]
        if (named := self.wanted.count(words)) < 2:
            self._refuse_renamed_header(row, words, number)
            return True
        # A header names each column. An id with a digit tells a row that only happens to hold such words.
        if named < len(self.columns) and any(character.isdigit() for cell in row for character in str(cell)):
            return True
        self._adopt(row)
        if differing := self.positions.keys() ^ self.columns.keys():
            raise InputError(
                f"{self.name}, {self.unit} {number}: a second header starts here, and only one of the two has "
                f"{' and '.join(sorted(differing))}. Give the joined files the same columns, or import each by itself."
            )
        return False

    def _refuse_renamed_header(self, row: Sequence[Any], words: list[str], number: int) -> None:
        """A joined file may come from an export that has other names for the columns."""
        if len(words) < max(2, len(self.columns)) or re.search(r"\d", "".join(map(str, row))):
            return
        own = set(map(plain, words))
        alike = [name for name in self.columns if plain(name) in own or lookalike(name, words)]
        if len(alike) >= min(3, len(self.columns)):
            raise InputError(
                f"{self.name}, {self.unit} {number}: a second header starts here, with other names for the columns. "
                "Give the joined files the same columns, or import each by itself."
            )

    def add(self, row: Sequence[Any], number: int) -> None:
        for column, position in self.positions.items():
            self.columns[column].append(row[position] if position < len(row) else None)
        self.numbers.append(number)

    def raw(self) -> Raw:
        header = ["" if cell is None else str(cell) for cell in self.header]
        return Raw(self.columns, Places(self.name, self.unit, self.numbers), header, list(self.ignored))

    def _adopt(self, header: Sequence[Any]) -> None:
        self.header = header
        self.width = max((i + 1 for i, cell in enumerate(header) if is_filled(cell)), default=0)
        self.positions = self.wanted.locate(header, self.name)
        self.ignored |= dict.fromkeys(unused(header, self.positions))


def is_filled(cell: Any) -> bool:
    return bool(cell.lstrip("\ufeff").strip()) if isinstance(cell, str) else cell is not None
