"""The one reader behind `import` and `--data`: any source in, a checked Table out."""

import gc
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stores import pointers
from stores.errors import InputError
from stores.tables import cells
from stores.tables.files import Raw, from_arrow, from_records, read_file
from stores.tables.schema import ARROW_TYPES, KINDS
from stores.tables.stackexchange import read_stackexchange
from stores.tables.table import Places, Table
from stores.tables.times import time_parser
from stores.tables.twitter import read_twitter

# A DataFrame or an Arrow table is accepted too.
TableSource = str | os.PathLike[str] | Table | Iterable[Mapping[str, Any]]
FORMAT_KINDS = {"twitter": "posts", "stackexchange": "questions"}
SPREADSHEET_DIGITS = 15
PART_ROWS = 20_000


@contextmanager
def without_collection() -> Iterator[None]:
    """A table is millions of lists with no cycles, and looking for cycles would take a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@without_collection()
def read_table(kind: str, source: TableSource, format: str = "table") -> Table:
    """Read posts, questions or pairs. Pictures are named but not yet bound to a store."""
    first, *rest = parts = list(read_parts(kind, source, format))
    if not rest:
        return first
    places = Places(first.places.name, first.places.unit, np.concatenate([part.places.numbers for part in parts]))
    return Table(kind, pa.concat_tables(part.arrow for part in parts), places)


def read_parts(kind: str, source: TableSource, format: str = "table") -> Iterator[Table]:
    """The table in one or more parts. Of a Twitter or Stack Exchange dump, only the ids stay in memory."""
    if kind not in KINDS:
        raise InputError(f"There is no {kind!r} table. Choose from {', '.join(KINDS)}.")
    if isinstance(source, Table) and source.kind == kind:
        yield source
        return
    if isinstance(source, str | os.PathLike):
        pointers.check(source)
    seen: dict[tuple[Any, ...], int] = {}
    for raw in [_read_raw(kind, source)] if format == "table" else _read_dump(kind, source, format):
        table = _checked(kind, raw)
        _refuse_rounded_ids(table)
        _refuse_lone_starts(table)
        _refuse_duplicates(table, seen)
        yield table


def _checked(kind: str, raw: Raw) -> Table:
    _require_columns(kind, raw)
    roles = KINDS[kind].columns
    columns = {name: _clean(kind, raw, name) for name in roles if name in raw.columns}
    if kind == "posts" and "mentions" not in columns:
        columns["mentions"] = [cells.handles(text) for text in columns["text"]]
    elif kind == "posts":
        _refuse_joined_handles(columns["mentions"], columns["text"], raw.places)
    if "categories" in columns:
        columns["categories"] = _keep_brackets(columns["categories"], raw.columns["categories"])
        _refuse_joined_categories(columns["categories"], raw)
    arrow = pa.table({name: pa.array(values, ARROW_TYPES[roles[name]]) for name, values in columns.items()})
    return Table(kind, arrow, raw.places)


def _read_dump(kind: str, source: Any, format: str) -> Iterator[Raw]:
    if FORMAT_KINDS.get(format) != kind:
        formats = ["table", *(name for name in FORMAT_KINDS if FORMAT_KINDS[name] == kind)]
        raise InputError(f"{kind} cannot be read as {format}. Use {' or '.join(formats)}.")
    records: Iterator[tuple[int, Mapping[str, Any]]]
    if format == "twitter":
        records, unit = read_twitter(Path(source)), "line"
    else:
        records, unit = enumerate(read_stackexchange(Path(source)), 1), "question"
    if not (part := list(islice(records, PART_ROWS))):
        raise InputError(f"{source} holds no {kind}. Give a file with at least one that is not a retweet.")
    while part:
        yield from_records(part, KINDS[kind].columns, str(source), unit)
        part = list(islice(records, PART_ROWS))


def _read_raw(kind: str, source: Any) -> Raw:
    wanted = KINDS[kind].columns
    if isinstance(source, Table):
        source = source.arrow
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


def _refuse_joined_handles(mentions: list[list[str]], texts: list[str], places: Places) -> None:
    """A name may hold a space, but not if its parts are handles of the same post."""
    for row, users in enumerate(mentions):
        for user in users:
            if " " in user and set(user.split()) <= set(cells.handles(texts[row])):
                raise InputError(f"{places[row]}, column mentions: {user[:80]!r} is several users. Join them with |.")


def _keep_brackets(categories: list[list[str]], written: list[Any]) -> list[list[str]]:
    """`[meta]` alone is no list if another cell, such as `[meta]|bug`, shows that the brackets belong to the name."""
    names = {path for paths in categories for path in paths if path.startswith("[")}
    return [
        [cell.strip()] if isinstance(cell, str) and cell.strip() in names else paths
        for cell, paths in zip(written, categories, strict=True)
    ]


def _refuse_joined_categories(categories: list[list[str]], raw: Raw) -> None:
    """A name may hold a comma. It is a list if its pieces turn up in other names too, and no cell has a |."""
    if any(not isinstance(cell, str | None) or "|" in (cell or "") for cell in raw.columns["categories"]):
        return
    if any(len(paths) > 1 for paths in categories):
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


def _refuse_lone_starts(table: Table) -> None:
    """A spreadsheet's row of totals looks like this."""
    for row, (_, possessee, start) in enumerate(table.row_keys() if "start" in table else []):
        if possessee is None and start is not None:
            raise InputError(f"{table.places[row]} has a start but no possessee. Name the object, or delete the row.")


def _refuse_duplicates(table: Table, seen: dict[tuple[Any, ...], int]) -> None:
    for row, key in enumerate(table.identities()):
        if key in seen:
            named = zip(KINDS[table.kind].key, key, strict=True)
            what = ", ".join(f"{name} {value!r}" for name, value in named if value is not None)
            raise InputError(
                f"{table.places[row]}: duplicate {what}, first seen at {table.places.unit} {seen[key]}. "
                "Delete one row or give it another id."
            )
        seen[key] = table.places.numbers[row]
