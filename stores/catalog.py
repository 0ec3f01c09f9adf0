"""The catalog: one row per file seen.

A run appends numbered parts, in which a later row replaces an earlier one of the same source and
path. When the run ends the parts are folded into one file.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import parquet
from stores.errors import InputError, damaged
from stores.files import SPARES, copy_file, names_in, read_all

STORED, SET_ASIDE, IGNORED = "stored", "set_aside", "ignored"
REMOVED = "removed on request"
LOST = "features lost: run extract again"
DROPPED = "no longer in its archive"
PART = re.compile(r"[0-9]{10}\.parquet")  # any other file in the folder is not ours, and is never read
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
        ("mtime", pa.timestamp("us", "UTC")),
        ("archive", pa.string()),  # the file that holds this one
        ("stamp", pa.int64()),  # changes whenever the file, or its archive, does
        ("retry", pa.bool_()),  # the next run reads it again, changed or not
        ("features", pa.string()),  # the array sets that were written for it, joined by commas
        ("earlier", pa.string()),  # the hashes that this path had before, likewise, so that `remove` finds them
    ]
)
_IDENTITY = ["source", "path", "archive", "stamp", "status", "reason", "retry", "content_hash", "earlier"]


def read(root: Path, columns: Sequence[str] | None = None) -> pa.Table:
    columns = list(columns or SCHEMA.names)
    if unknown := set(columns) - set(SCHEMA.names):
        raise InputError(f"The catalog has no column {unknown.pop()!r}. It has: {', '.join(SCHEMA.names)}.")
    folder = root / "catalog"
    parts = read_all(folder, PART, lambda path: parquet.read(path, columns))
    if not parts:
        raise damaged(folder, "it is missing")
    if len(parts := [part for part in parts if len(part)] or parts[:1]) == 1:
        return parts[0].select(columns)
    if not set(_IDENTITY) <= set(columns):
        return read(root, list(dict.fromkeys(columns + _IDENTITY))).select(columns)
    return latest(pa.concat_tables(parts)).select(columns)


def part_names(root: Path) -> list[str]:
    return names_in(root / "catalog", PART)


def full_paths(sources: pa.ChunkedArray, paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """`names.full_path` for whole columns."""
    folders = pc.utf8_rtrim(sources, "/").cast(pa.large_string())
    return pc.binary_join_element_wise(folders, paths.cast(pa.large_string()), pa.scalar("/", pa.large_string()))


def has_reason(table: pa.Table, *reasons: str) -> pa.ChunkedArray:
    return pc.is_in(table["reason"], pa.array(reasons))


def file_column(table: pa.Table) -> pa.ChunkedArray:
    """The path of the file on disk that each row came from."""
    return pc.coalesce(table["archive"], table["path"])


def _last_of_each(source: pa.ChunkedArray, path: pa.ChunkedArray) -> np.ndarray:
    """For each row, the number of the last row with the same two values."""

    def codes(column: pa.ChunkedArray) -> np.ndarray:
        encoded = column.cast(pa.large_string()).combine_chunks().dictionary_encode()
        return np.from_dlpack(encoded.indices).astype(np.int64)

    _, group = np.unique(codes(source) << 32 | codes(path), return_inverse=True)
    last = np.zeros(len(group), np.int64)
    np.maximum.at(last, group, np.arange(len(group)))
    return last[group]


def _with_history(table: pa.Table, last: np.ndarray, replaced: np.ndarray) -> pa.Table:
    """Hand the hashes of replaced rows on to the rows that replace them."""
    old, heirs = table.select(["content_hash", "status", "retry", "earlier"]).filter(replaced), last[replaced]
    hashes = table["content_hash"].cast(pa.large_string()).take(heirs)
    unfinished = pc.and_(old["retry"].fill_null(False), pc.is_valid(old["content_hash"]))  # some sets may hold it
    has_features = pc.or_(pc.equal(old["status"], STORED), unfinished)
    changed = pc.and_(has_features, pc.not_equal(old["content_hash"], hashes).fill_null(True))
    telling = pc.or_(changed, pc.is_valid(old["earlier"])).to_numpy()
    history: dict[int, set[str]] = defaultdict(set)
    for heir, row, differs in zip(
        heirs[telling], old.filter(telling).to_pylist(), changed.to_numpy()[telling], strict=True
    ):
        history[heir].update((row["earlier"] or "").split(","), [row["content_hash"]] * int(differs))
    if not history:
        return table
    mask = np.zeros(len(table), bool)
    mask[list(history)] = True
    own = table["earlier"].filter(mask).to_pylist()
    values = [
        ",".join(sorted({*history[heir], *(had or "").split(",")} - {""}))
        for heir, had in zip(sorted(history), own, strict=True)
    ]
    column = pc.replace_with_mask(table["earlier"].combine_chunks(), pa.array(mask), pa.array(values))
    return table.set_column(table.schema.get_field_index("earlier"), "earlier", column)


def latest(table: pa.Table) -> pa.Table:
    if not len(table):
        return table
    last = _last_of_each(table["source"], table["path"])
    keep = last == np.arange(len(table))
    if not keep.all():
        table = _with_history(table, last, ~keep)
    if table["archive"].null_count < len(table):
        # Complaints about an archive go when it is replaced. Rows that lead to features stay, as a deleted file's do.
        stamps = table["stamp"].to_numpy()
        current = stamps == stamps[_last_of_each(table["source"], file_column(table))]
        pictures = pc.or_(pc.equal(table["status"], STORED), has_reason(table, LOST, REMOVED)).to_numpy()
        dropped = keep & ~current & ~pictures & pc.is_valid(table["earlier"]).to_numpy()
        if dropped.any():
            table = with_values(table, dropped, status=IGNORED, reason=DROPPED, retry=False)
        keep &= current | pictures | dropped
    return table if keep.all() else table.filter(keep)


def append(root: Path, table: pa.Table) -> Path:
    """Add a part. The caller holds the store's lock."""
    last = (part_names(root) or ["0"])[-1].removesuffix(".parquet")
    path = root / "catalog" / f"{int(last) + 1:010d}.parquet"
    parquet.write(path, table)
    return path


def rewrite(root: Path, table: pa.Table) -> None:
    """Make `table` the whole catalog, and keep a spare copy of it."""
    kept, spares = append(root, table), root / SPARES / "catalog"
    copy_file(kept, spares / kept.name)
    for folder in spares, kept.parent:  # in this order, a spare without its original always means damage
        for name in names_in(folder, PART):
            if name != kept.name:
                (folder / name).unlink()


def is_folded(root: Path) -> bool:
    return len(part_names(root)) <= 1


def with_values(table: pa.Table, mask: np.ndarray | pa.ChunkedArray, **values: object) -> pa.Table:
    """The table with the given columns set to one value each in the rows of `mask`."""
    for name, value in values.items():
        column = pc.if_else(mask, pa.scalar(value, SCHEMA.field(name).type), table[name])
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def tally(column: pa.ChunkedArray) -> dict[str, int]:
    """How often each value occurs, commonest first."""
    pairs = [(item["values"], item["counts"]) for item in pc.value_counts(column.drop_null()).to_pylist()]
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def reason_tally(reasons: pa.ChunkedArray) -> dict[str, int]:
    """Reasons by kind, which is the part before the colon."""
    return tally(pc.list_element(pc.split_pattern(reasons.drop_null(), ":", max_splits=1), 0))
