"""The one reader behind `import` and `--data`: any source in, a checked Table out."""

import gc
import logging
import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stores import pointers
from stores.errors import InputError
from stores.tables import cells, joined, stackexchange, twitter
from stores.tables.columns import Wanted, checked_mapping, lookalike
from stores.tables.files import read_file
from stores.tables.mentions import handles, home_server, without_server
from stores.tables.pictures import ImageCells
from stores.tables.raw import Raw, from_arrow, from_records
from stores.tables.schema import ARROW_TYPES, KINDS
from stores.tables.table import Places, Table, reading_metadata
from stores.tables.times import time_parser

# A DataFrame or an Arrow table is accepted too.
TableSource = str | os.PathLike[str] | Table | Iterable[Mapping[str, Any]]
ColumnMapping = Mapping[str, str | None]  # our name to the table's, or to nothing if the table has no such column
FORMAT_KINDS = {"twitter": "posts", "stackexchange": "questions"}
PICTURE_NAMES = {"twitter": twitter.PICTURE_NAMES, "stackexchange": stackexchange.PICTURE_NAMES}
SPREADSHEET_DIGITS = 15
PART_ROWS = 20_000

log = logging.getLogger("pool5")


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
def read_table(
    kind: str,
    source: TableSource,
    format: str = "table",
    *,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> Table:
    """Read posts, questions or pairs. Pictures are named but not yet bound to a store."""
    first, *rest = parts = list(read_parts(kind, source, format, columns=columns, encoding=encoding))
    if not rest:
        return first
    places = Places(first.places.name, first.places.unit, np.concatenate([part.places.numbers for part in parts]))
    return Table(kind, pa.concat_tables(part.arrow for part in parts), places, first.picture_names)


def read_parts(
    kind: str,
    source: TableSource,
    format: str = "table",
    *,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
    server: str | None = None,
) -> Iterator[Table]:
    """The table in one or more parts. Of a Twitter or Stack Exchange dump, only the ids stay in memory."""
    if kind not in KINDS:
        raise InputError(f"There is no {kind!r} table. Choose from {', '.join(KINDS)}.")
    names = KINDS[kind].columns
    wanted = Wanted(names, checked_mapping(kind, names, columns), home_server=server)
    if format == "table":
        table, notes = read_whole(kind, source, wanted, encoding, expected=names)
        for note in notes:
            log.warning(note)
        yield table
        return
    seen: dict[tuple[Any, ...], int] = {}
    for raw in _read_dump(kind, source, format, wanted, encoding):
        table = _checked(kind, raw, seen)
        yield Table(kind, table.arrow, table.places, PICTURE_NAMES[format])


def read_whole(
    kind: str, source: TableSource, wanted: Wanted, encoding: str | None, expected: Collection[str]
) -> tuple[Table, list[str]]:
    """A plain table, and what to tell the user. It stops if an `expected` column is there under another name."""
    if isinstance(source, Table) and source.kind == kind:
        return source, []
    raw = _read_raw(source, wanted, encoding)
    _require_columns(kind, raw, wanted)
    _refuse_lookalikes(raw, [name for name in expected if raw.lacks(name) and wanted.mapping.get(name) != ""])
    table = _checked(kind, raw, {})
    server = None
    if kind == "posts" and "mentions" not in raw.columns:
        server = home_server(table["mentions"], table["author"], wanted.home_server)
    if server:
        table = table.with_column("mentions", pa.array(without_server(table["mentions"], server), ARROW_TYPES["users"]))
    arrow = table.arrow.replace_schema_metadata(reading_metadata(wanted.mapping, server))
    notes = [f"Ignored columns of {raw.places.name}: {_listed(raw.ignored)}."] if raw.ignored else []
    return Table(kind, arrow, table.places, attached=table.attached), notes


def _checked(kind: str, raw: Raw, seen: dict[tuple[Any, ...], int]) -> Table:
    roles = KINDS[kind].columns
    images = ImageCells()
    columns = {name: _clean(kind, raw, name, images) for name in roles if name in raw.columns}
    if "mentions" in columns:
        joined.refuse_joined_handles(columns["mentions"], columns["text"], raw.places)
    if "categories" in columns:
        columns["categories"] = joined.keep_brackets(columns["categories"], raw.columns["categories"])
        joined.refuse_joined_categories(columns["categories"], raw)
    for name in columns:
        if roles[name] in ("users", "categories"):
            joined.refuse_spaced_names(name, columns[name], raw)
    if kind == "posts" and "mentions" not in columns:
        columns["mentions"] = [handles(text) for text in columns["text"]]
    arrow = pa.table({name: pa.array(values, ARROW_TYPES[roles[name]]) for name, values in columns.items()})
    table = Table(kind, arrow, raw.places, attached=images.attached)
    _refuse_rounded_ids(table)
    _refuse_lone_starts(table)
    _refuse_duplicates(table, seen)
    return table


def _read_dump(kind: str, source: Any, format: str, wanted: Wanted, encoding: str | None) -> Iterator[Raw]:
    if FORMAT_KINDS.get(format) != kind:
        formats = ["table", *(name for name in FORMAT_KINDS if FORMAT_KINDS[name] == kind)]
        raise InputError(f"{kind} cannot be read as {format}. Use {' or '.join(formats)}.")
    if wanted.given:
        raise InputError(f"The {format} format has fixed fields. Leave out --column, or use --format table.")
    pointers.check(source)
    records: Iterator[tuple[int, Mapping[str, Any]]]
    if format == "twitter":
        records, unit = twitter.read_twitter(Path(source), encoding), "line"
    else:
        records, unit = enumerate(stackexchange.read_stackexchange(Path(source), encoding), 1), "question"
    while part := list(islice(records, PART_ROWS)):
        yield from_records(part, wanted, str(source), unit)


def _read_raw(source: Any, wanted: Wanted, encoding: str | None) -> Raw:
    if isinstance(source, Table):
        source = source.arrow
    if isinstance(source, str | os.PathLike):
        pointers.check(source)
        return read_file(Path(source), wanted, encoding)
    if isinstance(source, pa.Table):
        return from_arrow(source, wanted, "the table")
    if hasattr(source, "notna"):  # a pandas DataFrame
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    return from_records(enumerate(source, 1), wanted, "the table", "row")


def _require_columns(kind: str, raw: Raw, wanted: Wanted) -> None:
    for name, theirs in wanted.given.items():
        if theirs and raw.header and name not in raw.columns:
            raise InputError(
                f"{raw.places.name} has no column named {theirs!r} to read as {name}; its header is "
                f"{_listed(raw.header)}. Correct --column {name}=THEIRS."
            )
    required = KINDS[kind].required
    missing = [name for name in required if name not in raw.columns]
    if missing and raw.header:
        options = " ".join(_option(name, lookalike(name, raw.ignored) or "THEIRS") for name in missing)
        raise InputError(
            f"{raw.places.name} has no column named {' or '.join(missing)}; its header is {_listed(raw.header)}. "
            f"A {kind} table needs {', '.join(required)}: add the column, or say which it is with {options}."
        )
    if not len(raw.places.numbers):
        raise InputError(f"{raw.places.name} has no rows. Give a table with at least one.")


def _refuse_lookalikes(raw: Raw, absent: list[str]) -> None:
    """Ignoring such a column would change the results unseen: without its times, a table is split at random."""
    advice = []
    for name in absent:
        if theirs := lookalike(name, raw.ignored):
            lack = f"has rows with no {name}" if name in raw.columns else f"has no column named {name}"
            advice.append(
                f"{raw.places.name} {lack}, but {theirs!r} looks like it. "
                f"Pass {_option(name, theirs)} to use it, or {_option(name, '')} to go without."
            )
    if advice:
        raise InputError("\n".join(advice))


def _option(name: str, theirs: str) -> str:
    return "--column " + shlex.quote(f"{name}={theirs}")


def _listed(names: list[str], most: int = 20) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _clean(kind: str, raw: Raw, name: str, images: ImageCells) -> list[Any]:
    role, column = KINDS[kind].columns[name], raw.columns[name]
    parse = time_parser(column) if role == "time" else images.parse if name == "image" else cells.PARSERS[role]
    values: list[Any] = []
    try:
        for cell in column:
            value = parse(cell)
            if value is None and name in KINDS[kind].required and not cells.is_nobody(cell):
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
