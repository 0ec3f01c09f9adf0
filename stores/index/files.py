"""The files that an index describes. There may be 100,000s, so they are kept as columns and not as objects."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np


class Indexed(NamedTuple):
    """What the index knows of a file."""

    id: int  # never used again, so the entries of a file that has gone can stay until their segment is merged
    entries: int
    size: int  # in bytes
    key_sum: int  # equal for two files with the same keys


class Files(Mapping[str, Indexed]):
    """By name, oldest first. It never changes."""

    def __init__(self, names: list[str] | None = None, columns: object = ()) -> None:
        """`columns` has a row for each field of Indexed."""
        self.names = names or []
        self.columns = np.asarray(columns, np.uint64).reshape(len(Indexed._fields), len(self.names))
        self.ids, self.entries, self.sizes = self.columns[:3].astype(np.int64)
        self.key_sums = self.columns[3]

    @cached_property
    def _places(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def __getitem__(self, name: str) -> Indexed:
        return Indexed._make(self.columns[:, self._places[name]].tolist())

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def name_of(self, id: int) -> str:
        return self.names[int(np.searchsorted(self.ids, id))]

    def where(self, mask: np.ndarray) -> list[str]:
        return list(compress(self.names, mask.tolist()))

    def without(self, names: Collection[str]) -> "Files":
        kept = np.ones(len(self), bool)
        kept[[self._places[name] for name in names]] = False
        return Files(self.where(kept), self.columns[:, kept])

    def plus(self, new: Mapping[str, Indexed]) -> "Files":
        """Their names must be new, and their ids must rise."""
        return Files([*self.names, *new], np.hstack([self.columns, np.array(list(new.values()), np.uint64).T]))

    def renamed(self, moves: Mapping[str, str]) -> "Files":
        files = self.without([name for name in moves.values() if name in self])  # which the moves replace
        return Files([moves.get(name, name) for name in files], files.columns)
