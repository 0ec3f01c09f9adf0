"""The catalog of store format 1: numbered parts with fewer columns, in which a later row replaces an earlier one."""

from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from stores import parquet
from stores.catalog import columns, history, parts
from stores.catalog.columns import SCHEMA

COLUMNS = SCHEMA.names[: SCHEMA.names.index("earlier") + 1]


def part_names(folder: Path) -> list[str]:
    """The format 1 parts in a folder, if they are its catalog.

    They are if there are no other parts, or if the others are those of an unfinished migration.
    """
    names = parts.on_disk(folder)
    old = [name for name in names if parts.FORMAT_1_NAME.fullmatch(name)]
    return old if old == names or (folder / parts.PENDING).exists() else []


def read(folder: Path, names: list[str]) -> pa.Table:
    tables = [upgraded(parquet.read(folder / name, COLUMNS), folder / name) for name in names]
    return history.latest(pa.concat_tables(tables))


def upgraded(rows: pa.Table, path: Path) -> pa.Table:
    """A part's rows with today's columns. Format 1 kept no dates, so they get the time when the part was written."""
    seconds = int(path.stat().st_mtime)
    rows = columns.with_all_columns(rows)
    run = f"format-1-{xxhash.xxh32_hexdigest(path.read_bytes())}"  # so that two stores' rows never share one
    rows = columns.with_values(rows, True, run=run, first_seen=datetime.fromtimestamp(seconds, UTC))
    earlier_seen = pc.replace_substring_regex(rows["earlier"], "[^,]+", str(seconds))  # one time for each hash
    return columns.with_column(rows, "earlier_seen", earlier_seen)
