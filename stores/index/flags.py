"""A boolean flag for each entry of an index, with which `forget` and `remove` choose the rows to drop."""

from collections.abc import Iterator

import numpy as np

from stores.index.index import Hits, Index


class EntryFlags:
    """A flag for each entry of each file of an index. All are False at first."""

    def __init__(self, index: Index) -> None:
        self._index = index
        counts = np.zeros(index.next_id, np.int64)
        counts[index.files.ids] = index.files.entries
        self._starts = counts.cumsum() - counts  # of each file's flags, by its id
        self._flags = np.zeros(counts.sum(), bool)

    def of_file(self, name: str) -> np.ndarray:
        """A writable view of one file's flags."""
        file = self._index.files[name]
        start = self._starts[file.id]
        return self._flags[start : start + file.entries]

    def of_hits(self, hits: Hits) -> np.ndarray:
        return self._flags[self._starts[hits.files] + hits.rows]

    def flag_keys(self, keys: np.ndarray) -> None:
        """Flag every entry that has one of these distinct keys."""
        hits = self._index.find(keys)
        self._flags[self._starts[hits.files] + hits.rows] = True

    def by_file(self) -> Iterator[tuple[str, np.ndarray]]:
        """The name and the flags of each file that has a flag set."""
        files = self._index.files
        has_entries = files.entries > 0  # `reduceat` cannot take an empty range
        has_flag = np.zeros(len(files), bool)
        has_flag[has_entries] = np.logical_or.reduceat(self._flags, self._starts[files.ids[has_entries]])
        return ((name, self.of_file(name)) for name in files.where(has_flag))

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self._flags))

    @property
    def size(self) -> int:
        """The flagged rows' share of their files' bytes."""
        return round(sum(self._index.files[name].size * flags.mean() for name, flags in self.by_file()))
