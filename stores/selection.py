"""Chosen rows of an array set, for gathering many batches from."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from stores import removals
from stores.errors import Absent, damaged
from stores.files import is_local
from stores.shards import ArrayShard, Rows

if TYPE_CHECKING:
    from stores.sets import ArraySet, Located

MAX_MAPS = 30_000  # of all selections together; Linux allows a process 65,530
BLANK = -1  # in place of a shard's number, for a row of zeros
_maps: weakref.WeakValueDictionary[int, Rows] = weakref.WeakValueDictionary()


class Selection:
    """Rows numbered from 0. They stay readable while the store is extended or compacted.

    Shards are memory-mapped where a map outlives its file, and as long as the process may have more maps. The rows of
    any others come by plain reads, and are looked up again when their shard has gone.
    """

    def __init__(self, arrays: "ArraySet", keys: np.ndarray, blank: np.ndarray, mapped: bool) -> None:
        self.shape, self.dtype = arrays.shape, arrays.dtype
        self.scales = np.zeros(len(keys), np.float32) if self.dtype == np.uint8 else None
        self._arrays, self._keys = arrays, keys
        self._is_lasting = mapped  # as for training, which `remove` must not end
        self._may_map = mapped and is_local(arrays.folder)
        self._shards: list[ArrayShard] = []
        self._maps: dict[int, Rows] = {}  # by the number of their shard
        self._features = {BLANK: np.zeros((1, *self.shape), self.dtype)}  # likewise
        self._numbers = np.full(len(keys), BLANK)  # of each row's shard
        self._rows = np.zeros(len(keys), np.int64)  # in that shard
        self._is_mapped = np.ones(len(keys), bool)
        self._is_checked = blank.copy()
        self._locate(np.flatnonzero(~blank))

    def __reduce__(self) -> tuple:
        return self._arrays.select_unless_removed, (self._keys,)  # the copy maps the store afresh

    def __len__(self) -> int:
        return len(self._keys)

    def _locate(self, indices: np.ndarray) -> None:
        def note(found: Iterator["Located[ArrayShard]"]) -> None:
            for shard, rows, places in found:
                self._add(shard, rows, indices[places])

        self._arrays.read(self._keys[indices], note)

    def _add(self, shard: ArrayShard, rows: np.ndarray, indices: np.ndarray) -> None:
        number = len(self._shards)
        self._shards.append(shard)
        is_mapped = self._may_map and len(_maps) < MAX_MAPS
        if is_mapped:
            mapped = shard.map()
            self._maps[number] = _maps[id(mapped)] = mapped
            self._features[number] = mapped.features
        if self.scales is not None:
            self.scales[indices] = shard.scales()[rows]
        self._numbers[indices] = number
        self._rows[indices] = rows
        self._is_mapped[indices] = is_mapped

    def _places(self, indices: np.ndarray) -> Iterator[tuple[int, int]]:
        return zip(self._numbers[indices].tolist(), self._rows[indices].tolist(), strict=True)

    def gather(self, indices: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Copy rows as they are stored. No row is given out before its checksum has been checked."""
        indices = np.arange(0) if len(indices) == 0 else np.asarray(indices)
        indices = np.flatnonzero(indices) if indices.dtype == bool else indices
        out = np.empty((len(indices), *self.shape), self.dtype) if out is None else out[: len(indices)]
        self._read_unmapped(indices, out)
        positions = np.flatnonzero(self._is_mapped[indices])
        self._check(indices[positions])
        for position, (number, row) in zip(positions.tolist(), self._places(indices[positions]), strict=True):
            out[position] = self._features[number][row]
        return out

    def _check(self, indices: np.ndarray) -> None:
        unchecked = indices[~self._is_checked[indices]]
        for key, (number, row) in zip(self._keys[unchecked].tolist(), self._places(unchecked), strict=True):
            mapped = self._maps[number]
            if mapped.keys[row] != key or mapped.checksum(row) != mapped.checksums[row]:
                raise damaged(self._shards[number].path, f"row {row} fails its checksum")
        self._is_checked[unchecked] = True

    def _read_unmapped(self, indices: np.ndarray, out: np.ndarray) -> None:
        pending = np.flatnonzero(~self._is_mapped[indices])
        pending = pending[np.argsort(self._numbers[indices[pending]], kind="stable")]
        cuts = np.flatnonzero(np.diff(self._numbers[indices[pending]])) + 1
        for positions in np.split(pending, cuts) if len(pending) else ():
            wanted = indices[positions]
            shard = self._shards[self._numbers[wanted[0]]]
            try:
                rows = shard.take(self._rows[wanted])
            except FileNotFoundError:
                self._locate_again(np.flatnonzero(~self._is_mapped))
                return self._read_unmapped(indices, out)
            if (rows.keys != self._keys[wanted]).any():
                raise damaged(shard.path, "it has other rows than the index says")
            out[positions] = rows.features

    def _locate_again(self, indices: np.ndarray) -> None:
        """After a writer has replaced shards. A picture that it removed is zeros from now on."""

        def locate(removed: frozenset[str]) -> None:
            gone = removals.among(self._keys[indices], removed)
            self._numbers[indices[gone]] = BLANK
            self._rows[indices[gone]] = 0
            self._is_mapped[indices[gone]] = self._is_checked[indices[gone]] = True
            self._locate(indices[~gone])

        removals.despite(self._arrays.folder.parent, locate)

    def read(self, indices: np.ndarray | None = None) -> np.ndarray:
        """All rows, or these, as float16."""
        indices = np.arange(len(self)) if indices is None else np.asarray(indices, np.int64)
        was_blank = self._numbers[indices] == BLANK
        values = self.gather(indices)
        if not self._is_lasting and (gone := indices[(self._numbers[indices] == BLANK) & ~was_blank]).size:
            raise Absent(f"{self._keys[gone[0]].decode()} was removed while it was being read.", int(gone[0]))
        if self.scales is None:
            return values
        out = np.empty(values.shape, np.float16)
        for row, scale in enumerate(self.scales[indices]):  # a table per row, as numpy converts to float16 slowly
            (np.arange(256) * scale).astype(np.float16).take(values[row], out=out[row], mode="clip")
        return out
