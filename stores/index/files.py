"""The list of the files that an index describes."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np


class IndexedFile(NamedTuple):
    """What the index knows of a file."""

    id: int  # never used again, so the entries of a deleted file can stay until their segment is merged
    entries: int
    size: int  # in bytes
    key_sum: int  # equal for two files with the same keys


class IndexedFiles(Mapping[str, IndexedFile]):
    """An immutable mapping from names to files, oldest first. There may be 100,000s, so it keeps them as columns."""

    def __init__(self, names: list[str] | None = None, columns: object = ()) -> None:
        """`columns` has a row for each field of IndexedFile."""
        self.names = names or []
        self.columns = np.asarray(columns, np.uint64).reshape(len(IndexedFile._fields), len(self.names))
        ids, entries, sizes, key_sums = self.columns
        self.ids = ids.astype(np.int64)
        self.entries = entries.astype(np.int64)
        self.sizes = sizes.astype(np.int64)
        self.key_sums = key_sums

    @cached_property
    def _places(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def __getitem__(self, name: str) -> IndexedFile:
        return IndexedFile._make(self.columns[:, self._places[name]].tolist())

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def name_of(self, id: int) -> str:
        return self.names[int(self.ids.searchsorted(id))]

    def where(self, mask: np.ndarray) -> list[str]:
        """The names of the files in a mask."""
        return list(compress(self.names, mask.tolist()))

    def without(self, names: Collection[str]) -> "IndexedFiles":
        is_kept = np.ones(len(self), bool)
        is_kept[[self._places[name] for name in names]] = False
        return IndexedFiles(self.where(is_kept), self.columns[:, is_kept])

    def plus(self, new: Mapping[str, IndexedFile]) -> "IndexedFiles":
        """The names must be new, and the ids must rise."""
        new_columns = np.array(list(new.values()), np.uint64).T
        return IndexedFiles([*self.names, *new], np.hstack([self.columns, new_columns]))

    def renamed(self, moves: Mapping[str, str]) -> "IndexedFiles":
        overwritten = [name for name in moves.values() if name in self]
        files = self.without(overwritten)
        return IndexedFiles([moves.get(name, name) for name in files], files.columns)
