"""What a new row keeps of the rows that it replaces. Two rows are of one file when their full paths are equal."""

from collections import defaultdict
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores.catalog import columns
from stores.catalog.columns import CRAWL_COLUMNS, DROPPED, IGNORED, LOST, REMOVED, STORED, with_cells, with_column

Earlier = dict[str, int]  # when each hash was first seen, in seconds


def latest(rows: pa.Table) -> pa.Table:
    """The last row of each path."""
    if not len(rows):
        return rows
    last = _last_of_each(columns.full_paths(rows))
    keep = last == np.arange(len(rows))
    if not keep.all():
        replaced = np.flatnonzero(~keep)
        rows = _with_earlier_contents(rows, replaced, last[replaced])
        rows = _with_first_sight(rows, replaced, last[replaced])
        rows = _with_outer_source(rows, replaced, last[replaced])
    if rows["archive"].null_count < len(rows):
        # Complaints about an archive go when it is replaced. Rows that lead to features stay, as a deleted file's do.
        stamps = rows["stamp"].to_numpy()
        current = stamps == stamps[_last_of_each(columns.full_files(rows))]
        pictures = pc.or_(pc.equal(rows["status"], STORED), columns.has_reason(rows, LOST, REMOVED)).to_numpy()
        dropped = keep & ~current & ~pictures & pc.is_valid(rows["earlier"]).to_numpy()
        if dropped.any():
            rows = columns.with_values(rows, dropped, status=IGNORED, reason=DROPPED, retry=False)
        keep &= current | pictures | dropped
    return rows if keep.all() else rows.filter(keep)


def _last_of_each(values: pa.ChunkedArray) -> np.ndarray:
    """For each row, the number of the last row with the same value."""
    groups = columns.codes(values)
    last = np.zeros(len(groups), np.int64)
    np.maximum.at(last, groups, np.arange(len(groups)))
    return last[groups]


def earlier_of(hashes: str | None, times: str | None) -> Earlier:
    """From a row's `earlier` and `earlier_seen`."""
    return dict(zip(hashes.split(","), map(int, str(times).split(",")), strict=True)) if hashes else {}


def with_earlier(rows: pa.Table, by_row: dict[int, Earlier]) -> pa.Table:
    ordered = {row: sorted(earlier.items()) for row, earlier in by_row.items()}
    hashes = {row: ",".join(key for key, _ in pairs) or None for row, pairs in ordered.items()}
    times = {row: ",".join(str(seen) for _, seen in pairs) or None for row, pairs in ordered.items()}
    return with_cells(with_cells(rows, "earlier", {**hashes}), "earlier_seen", {**times})


def _with_earlier_contents(rows: pa.Table, replaced: np.ndarray, heirs: np.ndarray) -> pa.Table:
    """Hand the hashes of replaced rows on to the rows that replace them."""
    old = rows.select(["content_hash", "status", "retry", "earlier", "earlier_seen", "first_seen"]).take(replaced)
    unfinished = pc.and_(old["retry"].fill_null(False), pc.is_valid(old["content_hash"]))  # some sets may hold it
    has_features = pc.or_(pc.equal(old["status"], STORED), unfinished)
    differs = pc.not_equal(old["content_hash"], rows["content_hash"].take(heirs)).fill_null(True)
    old = old.append_column("changed", pc.and_(has_features, differs)).append_column("heir", pa.array(heirs))
    history: dict[int, Earlier] = defaultdict(dict)
    for row in old.filter(pc.field("changed") | pc.field("earlier").is_valid()).to_pylist():
        history[row["heir"]] |= earlier_of(row["earlier"], row["earlier_seen"])
        if row["changed"]:
            history[row["heir"]][row["content_hash"]] = _seconds(row["first_seen"])
    if not history:
        return rows
    own = rows.select(["earlier", "earlier_seen"]).take(list(history)).to_pylist()
    for earlier, row in zip(history.values(), own, strict=True):
        earlier |= earlier_of(row["earlier"], row["earlier_seen"])
    return with_earlier(rows, history)


def _seconds(moment: datetime | None) -> int:
    return int(moment.timestamp()) if moment else 0


def _with_first_sight(rows: pa.Table, replaced: np.ndarray, heirs: np.ndarray) -> pa.Table:
    """A file that holds what it held keeps its run, and its metadata unless it was read with some."""
    compared = rows.select(["content_hash", "size", "status", "reason"])
    old, new = compared.take(replaced), compared.take(heirs)
    same_hash = pc.equal(old["content_hash"].fill_null(""), new["content_hash"].fill_null(""))
    same_content = pc.and_(same_hash, pc.equal(old["size"], new["size"]).fill_null(True)).to_numpy()
    # A picture that is stored only now belongs to this run, whose export would otherwise miss it.
    was_kept_out = pc.and_not(pc.not_equal(old["status"], STORED), columns.has_reason(old, LOST))
    is_news = pc.and_(pc.equal(new["status"], STORED), was_kept_out).to_numpy()
    same = same_content & ~is_news
    first = np.arange(len(rows))
    np.minimum.at(first, heirs[same], replaced[same])
    for name in "run", "first_seen":
        rows = with_column(rows, name, rows[name].take(first))

    has_metadata = np.any([pc.is_valid(rows[name]).to_numpy() for name in CRAWL_COLUMNS], axis=0)
    is_removed = columns.has_reason(rows, REMOVED).to_numpy()
    for name in CRAWL_COLUMNS:
        # A URL stays even when the sidecar that gave it has gone, as `remove` may be asked for it.
        lacks = pc.is_null(rows[name]).to_numpy() if name == "url" else ~has_metadata & ~is_removed
        inherits = same_content & lacks[heirs] & pc.is_valid(rows[name]).to_numpy()[replaced]
        origin = np.arange(len(rows))
        origin[heirs[inherits]] = replaced[inherits]
        rows = with_column(rows, name, rows[name].take(origin))
    return rows


def takes_over(source: pa.ChunkedArray, other: pa.ChunkedArray) -> np.ndarray:
    """Of two sources that list one file, whether the first gets its row: the outer one does, unless it is `/`."""
    length, other_length = pc.binary_length(source).to_numpy(), pc.binary_length(other).to_numpy()
    return (length > 1) & ((length < other_length) | (other_length == 1))


def under_source(rows: pa.Table, source: str) -> pa.Table:
    """The same files, named from another source that holds them."""
    start = len(source.removesuffix("/")) + 1
    path = pc.utf8_slice_codeunits(columns.full_paths(rows), start)
    file = pc.utf8_slice_codeunits(columns.full_files(rows), start)
    rows = with_column(rows, "archive", pc.if_else(pc.is_valid(rows["archive"]), file, rows["archive"]))
    return columns.with_values(with_column(rows, "path", path), True, source=source)


def _with_outer_source(rows: pa.Table, replaced: np.ndarray, heirs: np.ndarray) -> pa.Table:
    """The rows of a file, an archive's new members among them, keep the outer source that they had."""
    outer = takes_over(rows["source"].take(replaced), rows["source"].take(heirs))
    if not outer.any():
        return rows
    files = columns.codes(columns.full_files(rows))
    for source in sorted(rows["source"].take(replaced[outer]).unique().to_pylist(), key=len, reverse=True):
        held = pc.equal(rows["source"], source).to_numpy()
        moved = np.flatnonzero(np.isin(files, files[replaced[outer & held[replaced]]]))
        order = np.arange(len(rows))
        order[moved] = len(rows) + np.arange(len(moved))
        rows = pa.concat_tables([rows, under_source(rows.take(moved), source)]).take(order)
    return rows
