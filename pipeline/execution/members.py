"""The changes to an archive's rows that need all of them at once: for repeated names, links and repeated errors."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog

LONGEST_CHAIN = 8  # of links to links


def settle(rows: pa.Table) -> pa.Table:
    """Give every row a path of its own, and every link the row of its target."""
    has_archives = rows["archive"].null_count < len(rows)
    if not has_archives:
        return rows
    rows = _keep_one_error_per_archive(rows)
    rows = _number_repeated_names(rows)
    return _follow_links(rows)


def _keep_one_error_per_archive(rows: pa.Table) -> pa.Table:
    """Several parts of an archive may each give a row about the archive itself. Keep the first of the most serious."""
    is_about_archive = pc.equal(rows["path"], rows["archive"]).fill_null(False).to_numpy()
    row_numbers = np.flatnonzero(is_about_archive).tolist()
    if len(row_numbers) < 2:
        return rows
    errors = rows.select(["source", "path", "retry", "status"]).take(row_numbers).to_pylist()
    error_by_row = dict(zip(row_numbers, errors, strict=True))

    def most_serious_first(row: int) -> tuple[bool, bool]:
        """An error to retry comes first, so that no retry is lost, and an ignored archive comes last."""
        return not error_by_row[row]["retry"], error_by_row[row]["status"] == catalog.IGNORED

    kept_rows: dict[tuple[str, str], int] = {}  # by archive
    for row in sorted(row_numbers, key=most_serious_first):
        kept_rows.setdefault((error_by_row[row]["source"], error_by_row[row]["path"]), row)
    keep = ~is_about_archive
    keep[list(kept_rows.values())] = True
    return rows.filter(keep)


def _number_repeated_names(rows: pa.Table) -> pa.Table:
    """A second `a.tar/x.jpg` becomes `a.tar/#2/x.jpg`, which makes the bare name an ambiguous reference."""
    names = _with_source(rows, "path")
    if pc.count_distinct(names).as_py() == len(rows):
        return rows
    paths = rows["path"].to_pylist()
    archives = catalog.file_column(rows).to_pylist()
    times_seen = Counter[str]()
    for row, name in enumerate(names.to_pylist()):
        times_seen[name] += 1
        if times_seen[name] > 1:
            member = paths[row].removeprefix(archives[row])
            paths[row] = f"{archives[row]}/#{times_seen[name]}{member}"
    return catalog.with_column(rows, "path", pa.array(paths, pa.string()))


def _follow_links(rows: pa.Table) -> pa.Table:
    """A link gets the row of its target, under its own path."""
    if rows["link"].null_count == len(rows):
        return rows
    linked_row = pc.index_in(_with_source(rows, "link"), _with_source(rows, "path").combine_chunks())
    own_row = pa.array(np.arange(len(rows)))
    next_row = pc.coalesce(linked_row, own_row).to_numpy()  # a row that links to nothing leads to itself
    targets = next_row
    for _ in range(LONGEST_CHAIN):
        targets = next_row[targets]
    resolved = catalog.with_column(rows.take(targets), "path", rows["path"])
    return catalog.with_column(resolved, "computed", rows["computed"])


def _with_source(rows: pa.Table, column: str) -> pa.ChunkedArray:
    """A column of paths, each with its source in front, so that equal paths of two sources differ."""
    text = pa.large_string()
    return pc.binary_join_element_wise(rows["source"].cast(text), rows[column].cast(text), pa.scalar("\0", text))
