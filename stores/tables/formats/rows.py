"""Turns the rows under a header into columns, for CSV files and workbooks."""

import re
from collections.abc import Sequence
from string import digits
from typing import Any

from stores.errors import InputError
from stores.tables.columns import WantedColumns, header_names, ignored_columns, lookalike, normalised
from stores.tables.places import Places
from stores.tables.raw import RawTable, is_filled

HEADER_SEARCH_LINES = 50  # the first header must be within this many lines
LONGEST_COLUMN_NAME = 60
FEWEST_HEADER_NAMES = 2  # a later row must name this many wanted columns to count as a header
FEWEST_LOOKALIKE_NAMES = 3  # or this many, if they have other platforms' names
_DIGIT = re.compile(r"\d")
_JOINED_FILES_REMEDY = "Give the joined files the same columns, or import each by itself."


class RowCollector:
    """Collects the wanted cells of each row, and keeps track of the header that applies.

    Files that were joined with `cat` have further headers, whose columns may be in another order and case.
    """

    def __init__(self, header: Sequence[Any], wanted: WantedColumns, name: str, unit: str) -> None:
        self._wanted = wanted
        self._name = name
        self._unit = unit
        self._numbers: list[int] = []
        self._ignored: dict[str, None] = {}  # an ordered set
        self._use_header(header)
        self._columns: dict[str, list[Any]] = {column: [] for column in self._positions}

    def skip(self, row: Sequence[Any], number: int) -> bool:
        """Return True if the row is empty or is a header. Such a header applies to the rows that follow."""
        if row == self.header:
            return True
        possible_names = [
            cell
            for cell in row
            if isinstance(cell, str) and len(cell) <= LONGEST_COLUMN_NAME and cell[:1] not in digits
        ]
        # A row with a digit, as most ids have, is a header only if it names every column.
        has_digit = _has_digit(row)
        if has_digit and len(possible_names) < len(self._columns):  # a quick test that settles nearly all rows
            return False
        named = self._wanted.count_named(possible_names)
        if has_digit and named < len(self._columns):
            return False
        if named >= FEWEST_HEADER_NAMES:
            self._use_later_header(row, number)
            return True
        if not has_digit:
            self._refuse_header_with_other_names(possible_names, number)
        return not any(map(is_filled, row))

    def add(self, row: Sequence[Any], number: int) -> None:
        """Add a row of data, which must have at least `width` cells."""
        for column, position in self._positions.items():
            self._columns[column].append(row[position])
        self._numbers.append(number)

    def table(self) -> RawTable:
        places = Places(self._name, self._unit, self._numbers)
        return RawTable(self._columns, places, header_names(self.header), list(self._ignored))

    def _use_header(self, header: Sequence[Any]) -> None:
        self.header = header
        filled_positions = [position for position, cell in enumerate(header) if is_filled(cell)]
        self.width = max(filled_positions, default=-1) + 1  # without the empty cells at its end
        self._positions = self._wanted.locate(header, self._name)
        self._ignored |= dict.fromkeys(ignored_columns(header, self._positions))

    def _use_later_header(self, header: Sequence[Any], number: int) -> None:
        self._use_header(header)
        differing = self._positions.keys() ^ self._columns.keys()
        if differing:
            raise InputError(
                f"{self._name}, {self._unit} {number}: a second header starts here, and only one of the two has "
                f"{' and '.join(sorted(differing))}. {_JOINED_FILES_REMEDY}"
            )

    def _refuse_header_with_other_names(self, names: list[str], number: int) -> None:
        """A joined file may come from an export that has other names for the columns."""
        if not self._columns or len(names) < max(FEWEST_HEADER_NAMES, len(self._columns)):
            return
        spellings = set(map(normalised, names))
        named = [column for column in self._columns if normalised(column) in spellings or lookalike(column, names)]
        if len(named) >= min(FEWEST_LOOKALIKE_NAMES, len(self._columns)):
            raise InputError(
                f"{self._name}, {self._unit} {number}: a second header starts here, with other names for the columns. "
                f"{_JOINED_FILES_REMEDY}"
            )


def _has_digit(row: Sequence[Any]) -> bool:
    return any(map(_DIGIT.search, map(str, row)))
