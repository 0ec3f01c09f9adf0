"""The one reader behind `import` and `--data`: any source in, a checked Table out."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from stores.errors import InputError
from stores.tables import cells
from stores.tables.files import Raw, from_arrow, from_records, read_file
from stores.tables.schema import ARROW_TYPES, KINDS
from stores.tables.table import Table
from stores.tables.times import time_parser
from stores.tables.twitter import read_twitter

# A DataFrame or an Arrow table is accepted too.
TableSource = str | os.PathLike[str] | Table | Iterable[Mapping[str, Any]]
FORMAT_KINDS = {"twitter": "posts", "stackexchange": "questions"}
SPREADSHEET_DIGITS = 15


def read_table(kind: str, source: TableSource, format: str = "table") -> Table:
    """Read posts, questions or pairs. Pictures are named but not yet bound to a store."""
    if kind not in KINDS:
        raise InputError(f"There is no {kind!r} table. Choose from {', '.join(KINDS)}.")
    if isinstance(source, Table):
        if source.kind == kind:
            return source
        source = source.arrow
    raw = _read_raw(kind, source, format)
    _require_columns(kind, raw)
    roles = KINDS[kind].columns
    columns = {name: _clean(kind, raw, name) for name in roles if name in raw.columns}
    if kind == "posts" and "mentions" not in columns:
        columns["mentions"] = [cells.handles(text) for text in columns["text"]]
    arrow = pa.table({name: pa.array(values, ARROW_TYPES[roles[name]]) for name, values in columns.items()})
    table = Table(kind, arrow, raw.places)
    _refuse_rounded_ids(table)
    _refuse_duplicates(table)
    return table


def _read_raw(kind: str, source: Any, format: str) -> Raw:
    wanted = KINDS[kind].columns
    if format != "table":
        if FORMAT_KINDS.get(format) != kind:
            formats = ["table", *(name for name in FORMAT_KINDS if FORMAT_KINDS[name] == kind)]
            raise InputError(f"{kind} cannot be read as {format}. Use {' or '.join(formats)}.")
        if format == "twitter":
            return from_records(read_twitter(Path(source)), wanted, str(source), "line")
        from stores.tables.stackexchange import read_stackexchange

        questions = enumerate(read_stackexchange(Path(source)), 1)
        return from_records(questions, wanted, str(source), "question")
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source), wanted)
    if isinstance(source, pa.Table):
        return from_arrow(source, wanted, "the table")
    if hasattr(source, "notna"):  # a pandas DataFrame
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    return from_records(enumerate(source, 1), wanted, "the table", "row")


def _require_columns(kind: str, raw: Raw) -> None:
    required = KINDS[kind].required
    missing = [name for name in required if name not in raw.columns]
    if missing and raw.header:
        found = ", ".join(repr(name[:40]) for name in raw.header[:20])
        raise InputError(
            f"{raw.places.name} has no column named {' or '.join(missing)}; its header is {found}. "
            f"A {kind} table needs {', '.join(required)}: rename or add the column."
        )
    if not len(raw.places.numbers):
        raise InputError(f"{raw.places.name} has no rows. Give a table with at least one.")


def _clean(kind: str, raw: Raw, name: str) -> list[Any]:
    role, column = KINDS[kind].columns[name], raw.columns[name]
    parse = time_parser(column) if role == "time" else cells.PARSERS[role]
    values: list[Any] = []
    try:
        for cell in column:
            value = parse(cell)
            if value is None and name in KINDS[kind].required:
                raise ValueError("the cell is empty. Fill it in or delete the row")
            values.append(value)
    except ValueError as error:
        raise InputError(f"{raw.places[len(values)]}, column {name}: {error}.") from None
    return values


def _refuse_rounded_ids(table: Table) -> None:
    """A spreadsheet keeps 15 digits of a number and writes zeros for the rest."""
    long = [
        (row, value) for row, value in enumerate(table.ids) if len(value) > SPREADSHEET_DIGITS + 2 and value.isdecimal()
    ]
    if len(long) >= 3 and not any(value[SPREADSHEET_DIGITS:].strip("0") for _, value in long):
        row, value = long[0]
        raise InputError(
            f"{table.places[row]}: the id {value}, like every long id here, has only zeros after "
            "its 15th digit, so a spreadsheet has rounded them. Export again from the original "
            "data, with the ids as text."
        )


def _refuse_duplicates(table: Table) -> None:
    seen: dict[tuple[Any, ...], int] = {}
    for row, key in enumerate(table.row_keys()):
        if (first := seen.setdefault(key, row)) != row:
            named = zip(KINDS[table.kind].key, key, strict=True)
            what = ", ".join(f"{name} {value!r}" for name, value in named if value is not None)
            raise InputError(
                f"{table.places[row]}: duplicate {what}, first seen at {table.places.unit} "
                f"{table.places.numbers[first]}. Delete one row or give it another id."
            )
