"""The catalog's columns and values, and operations on tables of its rows."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Values of `status`
STORED = "stored"
SET_ASIDE = "set_aside"
IGNORED = "ignored"

# Values of `reason` that the store itself gives
REMOVED = "removed on request"
LOST = "features lost: run extract again"
DROPPED = "no longer in its archive"

TIME = pa.timestamp("us", "UTC")
SCHEMA = pa.schema(
    [
        ("source", pa.string()),
        ("path", pa.string()),
        ("content_hash", pa.string()),
        ("status", pa.string()),
        ("reason", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("format", pa.string()),
        ("progressive", pa.bool_()),
        ("size", pa.int64()),
        ("mtime", TIME),
        ("archive", pa.string()),  # the file that holds this one
        ("stamp", pa.int64()),  # changes whenever the file, or its archive, does
        ("retry", pa.bool_()),  # the next run reads it again, changed or not
        ("features", pa.string()),  # the array sets that were written for it, joined by commas
        ("earlier", pa.string()),  # the hashes that this path had before, joined by commas, for `remove`
        ("earlier_seen", pa.string()),  # when each of those was first seen, in seconds since 1970
        ("run", pa.string()),  # the run in which this path first held this content
        ("first_seen", TIME),
        ("key", pa.string()),
        ("url", pa.string()),
        ("caption", pa.string()),
        ("metadata", pa.string()),  # a JSON object with the crawl's other fields that `--metadata` named
        ("metadata_stamp", pa.int64()),  # tells which fields were asked for when it was read
    ]
)
CRAWL_COLUMNS = ["key", "url", "caption", "metadata"]
Column: TypeAlias = pa.Array | pa.ChunkedArray


def full_paths(rows: pa.Table) -> pa.ChunkedArray:
    """The source and the path of each row, joined. No two rows of the catalog have the same full path."""
    return _under_source(rows, rows["path"])


def file_column(rows: pa.Table) -> pa.ChunkedArray:
    """The path of the file on disk that each row came from."""
    return pc.coalesce(rows["archive"], rows["path"])


def full_files(rows: pa.Table) -> pa.ChunkedArray:
    """Like `full_paths`, but an archive's member gets the full path of the archive."""
    return _under_source(rows, file_column(rows))


def _under_source(rows: pa.Table, paths: pa.ChunkedArray) -> pa.ChunkedArray:
    folders = pc.utf8_rtrim(rows["source"].cast(pa.string()), "/")
    return pc.binary_join_element_wise(folders, paths.cast(pa.string()), "/")


def is_under(paths: pa.ChunkedArray, place: str) -> np.ndarray:
    """Which full paths are this file, or anything in this folder or archive."""
    is_inside = pc.starts_with(paths, place.removesuffix("/") + "/")
    return pc.or_(pc.equal(paths, place), is_inside).to_numpy()


def has_reason(rows: pa.Table, *reasons: str) -> pa.ChunkedArray:
    return pc.is_in(rows["reason"], pa.array(reasons))


def _distinct(column: pa.ChunkedArray) -> list:
    return column.drop_null().unique().to_pylist()


def promised_sets(features: pa.ChunkedArray) -> set[str]:
    """All the feature sets that a `features` column names."""
    return {name for names in _distinct(features) for name in names.split(",") if name}


def promises(features: pa.ChunkedArray, name: str) -> np.ndarray:
    """A writable mask of the values of a `features` column that name this set."""
    values = [names for names in _distinct(features) if name in names.split(",")]
    return pc.is_in(features, pa.array(values, pa.string())).to_numpy().copy()


def with_column(rows: pa.Table, name: str, values: Column) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index(name), name, values)


def with_values(rows: pa.Table, mask: np.ndarray | Column | bool, **values: object) -> pa.Table:
    """The table with the given columns set to one value each in the rows of `mask`."""
    for name, value in values.items():
        scalar = pa.scalar(value, rows.schema.field(name).type)
        rows = with_column(rows, name, pc.if_else(mask, scalar, rows[name]))
    return rows


def with_cells(rows: pa.Table, name: str, cells: Mapping[int, object]) -> pa.Table:
    """The table with new values in some rows of one column."""
    mask = np.zeros(len(rows), bool)
    mask[list(cells)] = True
    values = pa.array([cells[row] for row in sorted(cells)], rows.schema.field(name).type)
    return with_column(rows, name, pc.replace_with_mask(rows[name].combine_chunks(), pa.array(mask), values))


def with_all_columns(rows: pa.Table) -> pa.Table:
    """The table in the catalog's schema, with nulls for the columns that it lacks."""
    present = rows.schema.names
    columns = [rows[field.name] if field.name in present else pa.nulls(len(rows), field.type) for field in SCHEMA]
    return pa.table(columns, SCHEMA)


def codes(values: Column) -> np.ndarray:
    """A number for each value, which is the same for equal ones."""
    return pc.index_in(values, pc.unique(values)).to_numpy()


def tally(column: Column) -> dict[str, int]:
    """How often each value occurs, commonest first."""
    counts = Counter({item["values"]: item["counts"] for item in pc.value_counts(column.drop_null()).to_pylist()})
    return dict(counts.most_common())


def reason_tally(reasons: pa.ChunkedArray) -> dict[str, int]:
    """How often each kind of reason occurs. The kind is the part before the colon."""
    halves = pc.split_pattern(reasons.drop_null(), ":", max_splits=1)
    return tally(pc.list_element(halves, 0))
