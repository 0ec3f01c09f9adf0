"""Marking rows of an index's files."""

from collections.abc import Iterator

import numpy as np

from stores.index.index import Hits, Index


class Marks:
    """A flag for each entry of each file."""

    def __init__(self, index: Index) -> None:
        self._index = index
        counts = np.zeros(index.next_id, np.int64)
        counts[list(index.names)] = [file.entries for file in index.files.values()]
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
        flagged = np.logical_or.reduceat(self._flags, self._starts[self._starts < len(self._flags)])
        for number in np.flatnonzero(flagged).tolist():
            if (name := self._index.names.get(number)) and self.of(name).any():
                yield name, self.of(name)

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self._flags))

    @property
    def size(self) -> int:
        """The flagged rows' share of their files' bytes."""
        return round(sum(self._index.files[name].size * flags.mean() for name, flags in self.by_file()))
