"""Marking rows of an index's files."""

from collections.abc import Iterator

import numpy as np

from stores.index.index import Hits, Index


class Marks:
    """A flag for each entry of each file."""

    def __init__(self, index: Index) -> None:
        self._index = index
        counts = np.zeros(index.next_id, np.int64)
        counts[index.files.ids] = index.files.entries
        self._starts = counts.cumsum() - counts
        self._flags = np.zeros(counts.sum(), bool)

    def of(self, name: str) -> np.ndarray:
        """One file's flags, which may be set."""
        file = self._index.files[name]
        return self._flags[self._starts[file.id] :][: file.entries]

    def at(self, hits: Hits) -> np.ndarray:
        return self._flags[self._starts[hits.files] + hits.rows]

    def mark(self, keys: np.ndarray) -> "Marks":
        """Flag every entry that has one of these distinct keys."""
        hits = self._index.find(keys)
        self._flags[self._starts[hits.files] + hits.rows] = True
        return self

    def by_file(self) -> Iterator[tuple[str, np.ndarray]]:
        """The files that have a flag set, each with its flags."""
        files = self._index.files
        is_flagged = files.entries > 0
        is_flagged[is_flagged] = np.logical_or.reduceat(self._flags, self._starts[files.ids[is_flagged]])
        return ((name, self.of(name)) for name in files.where(is_flagged))

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self._flags))

    @property
    def size(self) -> int:
        """The flagged rows' share of their files' bytes."""
        return round(sum(self._index.files[name].size * flags.mean() for name, flags in self.by_file()))
