"""Checks of a table's header and of its ids. Each raises an InputError that names the cause and the remedy."""

import shlex
from collections.abc import Collection

from stores.errors import InputError
from stores.tables.columns import WantedColumns, lookalike
from stores.tables.raw import RawTable
from stores.tables.schema import KINDS
from stores.tables.table import RowKey, Table

SPREADSHEET_DIGITS = 15  # a spreadsheet keeps this many digits of a number, and writes zeros for the rest
# Ids count as rounded only if there are enough of them, with enough zeros, to rule out chance.
FEWEST_ROUNDED_IDS = 3
FEWEST_ROUNDED_DIGITS = 3
MOST_NAMES_SHOWN = 20
LONGEST_NAME_SHOWN = 40


def check_header(kind: str, raw: RawTable, wanted: WantedColumns, expected: Collection[str]) -> None:
    """Require the columns that this kind needs, and refuse an `expected` column that is there under another name."""
    if raw.header:
        _require_mapped_columns(raw, wanted)
        _require_columns(kind, raw)
    if not len(raw.places.numbers):
        raise InputError(f"{raw.places.name} has no rows. Give a table with at least one.")
    absent = [name for name in expected if raw.lacks(name) and not wanted.is_dismissed(name)]
    _refuse_lookalikes(raw, absent)


def listed_names(names: list[str]) -> str:
    shown = ", ".join(repr(name[:LONGEST_NAME_SHOWN]) for name in names[:MOST_NAMES_SHOWN])
    if len(names) > MOST_NAMES_SHOWN:
        return f"{shown} and {len(names) - MOST_NAMES_SHOWN:,} more"
    return shown


def _require_mapped_columns(raw: RawTable, wanted: WantedColumns) -> None:
    for name, theirs in wanted.given.items():
        if theirs and name not in raw.columns:
            raise InputError(
                f"{raw.places.name} has no column named {theirs!r} to read as {name}; its header is "
                f"{listed_names(raw.header)}. Correct --column {name}=THEIRS."
            )


def _require_columns(kind: str, raw: RawTable) -> None:
    required = KINDS[kind].required
    missing = [name for name in required if name not in raw.columns]
    if missing:
        options = " ".join(_column_option(name, lookalike(name, raw.ignored) or "THEIRS") for name in missing)
        raise InputError(
            f"{raw.places.name} has no column named {' or '.join(missing)}; its header is {listed_names(raw.header)}. "
            f"A {kind} table needs {', '.join(required)}: add the column, or say which it is with {options}."
        )


def _refuse_lookalikes(raw: RawTable, absent: list[str]) -> None:
    """Ignoring such a column would change the results unseen: without its times, a table is split at random."""
    messages = []
    for name in absent:
        theirs = lookalike(name, raw.ignored)
        if not theirs:
            continue
        problem = f"has rows with no {name}" if name in raw.columns else f"has no column named {name}"
        messages.append(
            f"{raw.places.name} {problem}, but {theirs!r} looks like it. "
            f"Pass {_column_option(name, theirs)} to use it, or {_column_option(name, '')} to go without."
        )
    if messages:
        raise InputError("\n".join(messages))


def _column_option(name: str, theirs: str) -> str:
    return "--column " + shlex.quote(f"{name}={theirs}")


class KeyChecker:
    """Checks the key columns of a table. It remembers the keys, so that it finds duplicates across a table's parts."""

    def __init__(self) -> None:
        self._line_of_key: dict[RowKey, int] = {}

    def check(self, part: Table) -> None:
        _refuse_rounded_ids(part)
        _refuse_starts_without_possessee(part)
        self._refuse_duplicates(part)

    def _refuse_duplicates(self, part: Table) -> None:
        lines = part.places.numbers.tolist()
        for row, key in enumerate(part.normalised_keys()):
            if key in self._line_of_key:
                values = zip(KINDS[part.kind].key, key, strict=True)
                described = ", ".join(f"{name} {value!r}" for name, value in values if value is not None)
                raise InputError(
                    f"{part.places[row]}: duplicate {described}, first seen at {part.places.unit} "
                    f"{self._line_of_key[key]}. Delete one row or give it another id."
                )
            self._line_of_key[key] = lines[row]


def _refuse_rounded_ids(table: Table) -> None:
    rounded_rows = []
    for row, value in enumerate(table.ids):
        if len(value) >= SPREADSHEET_DIGITS + FEWEST_ROUNDED_DIGITS and value.isdecimal():
            if value[SPREADSHEET_DIGITS:].strip("0"):
                return  # a spreadsheet would have rounded this one too
            rounded_rows.append(row)
    if len(rounded_rows) >= FEWEST_ROUNDED_IDS:
        row = rounded_rows[0]
        raise InputError(
            f"{table.places[row]}: the id {table.ids[row]}, like every long id here, has only zeros after "
            "its 15th digit, so a spreadsheet has rounded them. Export again from the original "
            "data, with the ids as text."
        )


def _refuse_starts_without_possessee(table: Table) -> None:
    """A spreadsheet's row of totals looks like this."""
    if "start" not in table:
        return
    for row, (_, possessee, start) in enumerate(table.row_keys()):
        if possessee is None and start is not None:
            raise InputError(f"{table.places[row]} has a start but no possessee. Name the object, or delete the row.")
