"""What can be settled only when all of an archive's rows are together: repeated names, and links."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog

LONGEST_CHAIN = 8  # of links to links


def settle(rows: pa.Table) -> pa.Table:
    return rows if rows["archive"].null_count == len(rows) else _follow_links(_number_repeats(rows))


def _full_names(rows: pa.Table, column: str) -> pa.ChunkedArray:
    source, name = (rows[key].cast(pa.large_string()) for key in ("source", column))
    return pc.binary_join_element_wise(source, name, pa.scalar("\0", pa.large_string()))


def _with_column(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index(name), name, values)


def _number_repeats(rows: pa.Table) -> pa.Table:
    """A second `a.tar/x.jpg` becomes `a.tar/#2/x.jpg`, which makes the bare name an ambiguous reference."""
    names = _full_names(rows, "path")
    if pc.count_distinct(names).as_py() == len(rows):
        return rows
    paths, counts, keep = rows["path"].to_pylist(), Counter[str](), np.ones(len(rows), bool)
    for place, (name, archive) in enumerate(zip(names.to_pylist(), catalog.file_column(rows).to_pylist(), strict=True)):
        counts[name] += 1
        if counts[name] > 1:
            keep[place] = paths[place] != archive  # several parts may complain of the archive itself
            paths[place] = f"{archive}/#{counts[name]}{paths[place].removeprefix(archive)}"
    return _with_column(rows, "path", pa.array(paths, pa.string())).filter(keep)


def _follow_links(rows: pa.Table) -> pa.Table:
    """A link gets the row of its target, under its own path."""
    if rows["link"].null_count == len(rows):
        return rows
    own = np.arange(len(rows))
    step = pc.index_in(_full_names(rows, "link"), _full_names(rows, "path").combine_chunks()).fill_null(-1).to_numpy()
    targets = step = np.where(step < 0, own, step)
    for _ in range(LONGEST_CHAIN):
        targets = step[targets]
    linked = _with_column(rows.take(targets), "path", rows["path"])
    return _with_column(linked, "computed", rows["computed"])
