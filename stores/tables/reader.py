"""Reads a file, a DataFrame or a list of dicts as a checked Table. `import` and every `--data` option use it."""

import gc
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stores import pointers
from stores.errors import InputError
from stores.tables import mastodon
from stores.tables.checks import KeyChecker, check_header, listed_names
from stores.tables.columns import ColumnMapping, WantedColumns, checked_mapping
from stores.tables.files import read_file
from stores.tables.formats.stackexchange import read_stackexchange
from stores.tables.formats.twitter import read_twitter
from stores.tables.parsing import parse_table
from stores.tables.raw import RawTable, from_arrow, from_records
from stores.tables.schema import KINDS
from stores.tables.table import Table

# A DataFrame or an Arrow table is accepted too.
TableSource = str | os.PathLike[str] | Table | Iterable[Mapping[str, Any]]
KIND_OF_DUMP = {"twitter": "posts", "stackexchange": "questions"}  # by --format
PART_ROWS = 20_000

log = logging.getLogger("pool5")


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """A table is millions of lists with no cycles, and looking for cycles would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@garbage_collector_paused()
def read_table(
    kind: str,
    source: TableSource,
    format: str = "table",
    *,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> Table:
    """Read posts, questions or pairs. Pictures are named but not yet bound to a store."""
    parts = list(read_parts(kind, source, format, columns=columns, encoding=encoding))
    if len(parts) == 1:
        return parts[0]
    arrow = pa.concat_tables(part.arrow for part in parts)
    numbers = np.concatenate([part.places.numbers for part in parts])
    return Table(kind, arrow, parts[0].places.with_numbers(numbers), format)


def read_parts(
    kind: str,
    source: TableSource,
    format: str = "table",
    *,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
    home_server: str | None = None,
) -> Iterator[Table]:
    """Yield a plain table whole, and a Twitter or Stack Exchange dump in parts, of which only the ids are kept."""
    if kind not in KINDS:
        raise InputError(f"There is no {kind!r} table. Choose from {', '.join(KINDS)}.")
    names = KINDS[kind].columns
    wanted = WantedColumns(names, checked_mapping(kind, names, columns))
    if format == "table":
        table, warnings = read_plain_table(kind, source, wanted, encoding, home_server, expected=names)
        for warning in warnings:
            log.warning(warning)
        yield table
    else:
        yield from _read_dump(kind, source, format, wanted, encoding)


def read_plain_table(
    kind: str,
    source: TableSource,
    wanted: WantedColumns,
    encoding: str | None,
    home_server: str | None,
    expected: Collection[str],
) -> tuple[Table, list[str]]:
    """The table, and the warnings for the user. It stops if an `expected` column is there under another name.

    `home_server` is the Mastodon server of the posts that were read before, if there is one.
    """
    if isinstance(source, Table) and source.kind == kind:
        return source, []
    raw = _read_raw(source, wanted, encoding)
    check_header(kind, raw, wanted, expected)
    table = parse_table(kind, raw)
    KeyChecker().check(table)
    if kind == "posts" and "mentions" not in raw.columns:
        home_server = mastodon.find_home_server(table, home_server)
        if home_server:
            table = mastodon.with_local_mentions(table, home_server)
    warnings = [f"Ignored columns of {raw.places.name}: {listed_names(raw.ignored)}."] if raw.ignored else []
    return table.with_metadata(wanted.mapping, home_server), warnings


def _read_raw(source: Any, wanted: WantedColumns, encoding: str | None) -> RawTable:
    if isinstance(source, str | os.PathLike):
        pointers.check(source)
        return read_file(Path(source), wanted, encoding)
    if isinstance(source, Table):
        source = source.arrow
    if isinstance(source, pa.Table):
        return from_arrow(source, wanted, "the table")
    if hasattr(source, "notna"):  # a pandas DataFrame
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    return from_records(enumerate(source, 1), wanted, "the table", "row")


def _read_dump(kind: str, source: Any, format: str, wanted: WantedColumns, encoding: str | None) -> Iterator[Table]:
    if KIND_OF_DUMP.get(format) != kind:
        dump_formats = [name for name, dump_kind in KIND_OF_DUMP.items() if dump_kind == kind]
        raise InputError(f"{kind} cannot be read as {format}. Use {' or '.join(['table', *dump_formats])}.")
    if wanted.given:
        raise InputError(f"The {format} format has fixed fields. Leave out --column, or use --format table.")
    pointers.check(source)
    records: Iterator[tuple[int, Mapping[str, Any]]]
    if format == "twitter":
        records = read_twitter(Path(source), encoding)
        unit = "line"
    else:
        records = enumerate(read_stackexchange(Path(source), encoding), 1)
        unit = "question"
    keys = KeyChecker()
    while batch := list(islice(records, PART_ROWS)):
        part = parse_table(kind, from_records(batch, wanted, str(source), unit), format)
        keys.check(part)
        yield part
