"""Dropping the rows of files that an earlier run could not read, once they have been read or have gone."""

import os
from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from stores import catalog
from stores.catalog import parts
from stores.catalog.writer import CatalogWriter
from stores.names import holds, unescape


def needs_no_retry(full_path: str, sources: Iterable[str]) -> bool:
    """Whether a path that could not be read has since gone, or is a folder that can now be listed.

    This holds only under the run's own sources. Anywhere else, a missing file may be on a disk that is not mounted.
    """
    if "://" in full_path or not any(holds(source, full_path) for source in sources):
        return False
    path = unescape(full_path)
    return not os.path.lexists(path) or (os.path.isdir(path) and os.access(path, os.R_OK))


def drop_outdated_failures(writer: CatalogWriter, sources: list[str], retried: set[str], failed: set[str]) -> None:
    """`retried` has the files that this run tried again, and `failed` the paths that it could not read."""
    for name, part in list(writer.parts.items()):
        if part.unread and any(holds(source, part.source) or holds(part.source, source) for source in sources):
            _drop_from_part(writer, name, sources, retried, failed)


def _drop_from_part(writer: CatalogWriter, part: str, sources: list[str], retried: set[str], failed: set[str]) -> None:
    rows = writer.read(part)
    row_numbers = np.flatnonzero(parts.is_unread(rows).to_numpy())
    unread = rows.take(row_numbers)
    paths = catalog.full_paths(unread).to_pylist()
    files = catalog.full_files(unread).to_pylist()

    is_outdated = np.zeros(len(rows), bool)
    for row, path, file in zip(row_numbers, paths, files, strict=True):
        if path not in failed:
            is_outdated[row] = file in retried or needs_no_retry(path, sources)
    if is_outdated.any():
        rows = catalog.with_values(rows, is_outdated, retry=False)
        once_held_a_picture = pc.is_valid(rows["earlier"]).to_numpy()  # such a row stays, for `remove` to find
        writer.replace(part, rows.filter(~is_outdated | once_held_a_picture))
