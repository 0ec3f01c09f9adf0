"""Merges catalog rows that have the same full path: the last one counts, and it keeps some facts of the others.

Below, `old` holds the numbers of the replaced rows, and `new` holds the number of the row that replaces each.
"""

from collections import defaultdict
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores.catalog import columns
from stores.catalog.columns import CRAWL_COLUMNS, DROPPED, IGNORED, LOST, REMOVED, STORED, with_cells, with_column

Earlier = dict[str, int]  # a path's earlier hashes, and when each was first seen, in seconds


def latest(rows: pa.Table) -> pa.Table:
    """The last row of each path, with what it inherits from the rows before it."""
    if not len(rows):
        return rows
    last = _last_of_each(columns.full_paths(rows))
    is_kept = last == np.arange(len(rows))
    if not is_kept.all():
        old = np.flatnonzero(~is_kept)
        new = last[old]
        rows = _inherit_earlier_contents(rows, old, new)
        has_same_content = _has_same_content(rows, old, new)
        rows = _inherit_run(rows, old[has_same_content], new[has_same_content])
        rows = _inherit_crawl_columns(rows, old[has_same_content], new[has_same_content])
        rows = _inherit_outer_source(rows, old, new)
    if rows["archive"].null_count < len(rows):
        is_outdated = is_kept & _is_outdated_member(rows)
        # A row with earlier contents must stay, so that `remove` finds them.
        has_earlier = pc.is_valid(rows["earlier"]).to_numpy()
        if (is_outdated & has_earlier).any():
            rows = columns.with_values(rows, is_outdated & has_earlier, status=IGNORED, reason=DROPPED, retry=False)
        is_kept &= ~is_outdated | has_earlier
    return rows if is_kept.all() else rows.filter(is_kept)


def _is_outdated_member(rows: pa.Table) -> np.ndarray:
    """The rows from an older version of their archive, other than pictures: those stay, as a deleted file's do."""
    stamps = rows["stamp"].to_numpy()
    is_current = stamps == stamps[_last_of_each(columns.full_files(rows))]
    is_picture = pc.or_(pc.equal(rows["status"], STORED), columns.has_reason(rows, LOST, REMOVED)).to_numpy()
    return ~is_current & ~is_picture


def _last_of_each(values: pa.ChunkedArray) -> np.ndarray:
    """For each row, the number of the last row with the same value."""
    groups = columns.codes(values)
    last = np.zeros(len(groups), np.int64)
    np.maximum.at(last, groups, np.arange(len(groups)))
    return last[groups]


def earlier_of(hashes: str | None, times: str | None) -> Earlier:
    """Parse a row's `earlier` and `earlier_seen`."""
    if not hashes:
        return {}
    return dict(zip(hashes.split(","), map(int, str(times).split(",")), strict=True))


def with_earlier(rows: pa.Table, by_row: dict[int, Earlier]) -> pa.Table:
    """The table with new values of `earlier` and `earlier_seen` in these rows."""
    hashes = {}
    times = {}
    for row, earlier in by_row.items():
        keys = sorted(earlier)
        hashes[row] = ",".join(keys) or None
        times[row] = ",".join(str(earlier[key]) for key in keys) or None
    rows = with_cells(rows, "earlier", hashes)
    return with_cells(rows, "earlier_seen", times)


def _inherit_earlier_contents(rows: pa.Table, old: np.ndarray, new: np.ndarray) -> pa.Table:
    """Add the hashes that replaced rows have and had to the `earlier` column of the rows that replace them."""
    replaced = rows.select(["content_hash", "status", "retry", "earlier", "earlier_seen", "first_seen"]).take(old)
    # A file that is to be retried may have been written to some of the feature sets.
    is_unfinished = pc.and_(replaced["retry"].fill_null(False), pc.is_valid(replaced["content_hash"]))
    has_features = pc.or_(pc.equal(replaced["status"], STORED), is_unfinished)
    differs = pc.not_equal(replaced["content_hash"], rows["content_hash"].take(new)).fill_null(True)
    replaced = replaced.append_column("is_overwritten", pc.and_(has_features, differs))
    replaced = replaced.append_column("new_row", pa.array(new))

    inherited: dict[int, Earlier] = defaultdict(dict)
    for row in replaced.filter(pc.field("is_overwritten") | pc.field("earlier").is_valid()).to_pylist():
        earlier = inherited[row["new_row"]]
        earlier.update(earlier_of(row["earlier"], row["earlier_seen"]))
        if row["is_overwritten"]:
            earlier[row["content_hash"]] = _seconds(row["first_seen"])
    if not inherited:
        return rows
    new_rows = rows.select(["earlier", "earlier_seen"]).take(list(inherited)).to_pylist()
    for earlier, row in zip(inherited.values(), new_rows, strict=True):
        earlier.update(earlier_of(row["earlier"], row["earlier_seen"]))
    return with_earlier(rows, inherited)


def _seconds(moment: datetime | None) -> int:
    return int(moment.timestamp()) if moment else 0


def _has_same_content(rows: pa.Table, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    hashes = rows["content_hash"].fill_null("")
    same_hash = pc.equal(hashes.take(old), hashes.take(new))
    same_size = pc.equal(rows["size"].take(old), rows["size"].take(new)).fill_null(True)
    return pc.and_(same_hash, same_size).to_numpy()


def _inherit_run(rows: pa.Table, old: np.ndarray, new: np.ndarray) -> pa.Table:
    """Files whose content is unchanged keep the run and the time in which they were first seen."""
    # A picture that is stored only now belongs to this run, whose export would otherwise miss it.
    replaced = rows.select(["status", "reason"]).take(old)
    was_never_stored = pc.and_not(pc.not_equal(replaced["status"], STORED), columns.has_reason(replaced, LOST))
    is_newly_stored = pc.and_(pc.equal(rows["status"].take(new), STORED), was_never_stored).to_numpy()
    origins = np.arange(len(rows))
    np.minimum.at(origins, new[~is_newly_stored], old[~is_newly_stored])
    for name in "run", "first_seen":
        rows = with_column(rows, name, rows[name].take(origins))
    return rows


def _inherit_crawl_columns(rows: pa.Table, old: np.ndarray, new: np.ndarray) -> pa.Table:
    """Files whose content is unchanged keep their key, URL, caption and metadata, unless they were read with any."""
    has_value = {name: pc.is_valid(rows[name]).to_numpy() for name in CRAWL_COLUMNS}
    has_any_value = np.any(list(has_value.values()), axis=0)
    is_removed = columns.has_reason(rows, REMOVED).to_numpy()
    for name in CRAWL_COLUMNS:
        # A URL stays even when the sidecar that gave it has gone, as `remove` may be asked for it.
        needs_value = ~has_value[name] if name == "url" else ~has_any_value & ~is_removed
        inherits = needs_value[new] & has_value[name][old]
        origins = np.arange(len(rows))
        origins[new[inherits]] = old[inherits]
        rows = with_column(rows, name, rows[name].take(origins))
    return rows


def is_outer_source(source: pa.ChunkedArray, other: pa.ChunkedArray) -> np.ndarray:
    """Of two sources that list one file, whether the first gets its row: the outer one does, unless it is `/`."""
    length = pc.binary_length(source).to_numpy()
    other_length = pc.binary_length(other).to_numpy()
    is_root = length <= len("/")
    other_is_root = other_length == len("/")
    return ~is_root & ((length < other_length) | other_is_root)


def under_source(rows: pa.Table, source: str) -> pa.Table:
    """The same files, named from another source that holds them."""
    start = len(source.removesuffix("/")) + 1
    path = pc.utf8_slice_codeunits(columns.full_paths(rows), start)
    file = pc.utf8_slice_codeunits(columns.full_files(rows), start)
    rows = with_column(rows, "archive", pc.if_else(pc.is_valid(rows["archive"]), file, rows["archive"]))
    rows = with_column(rows, "path", path)
    return columns.with_values(rows, True, source=source)


def _inherit_outer_source(rows: pa.Table, old: np.ndarray, new: np.ndarray) -> pa.Table:
    """The rows of a file, an archive's new members among them, keep the outer source that they had."""
    outer_rows = old[is_outer_source(rows["source"].take(old), rows["source"].take(new))]
    if not len(outer_rows):
        return rows
    files = columns.codes(columns.full_files(rows))
    outer_sources = rows["source"].take(outer_rows).unique().to_pylist()
    for source in sorted(outer_sources, key=len, reverse=True):  # the outermost comes last, and so counts
        is_of_source = pc.equal(rows["source"], source).to_numpy()
        its_files = files[outer_rows[is_of_source[outer_rows]]]
        moved = np.flatnonzero(np.isin(files, its_files))
        rows = _with_rows(rows, moved, under_source(rows.take(moved), source))
    return rows


def _with_rows(rows: pa.Table, numbers: np.ndarray, replacements: pa.Table) -> pa.Table:
    """The table with other rows at these numbers."""
    order = np.arange(len(rows))
    order[numbers] = len(rows) + np.arange(len(numbers))
    return pa.concat_tables([rows, replacements]).take(order)
