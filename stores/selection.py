"""Selection: chosen rows of an array set, from which training gathers many batches."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from stores import removals
from stores.errors import Absent, damaged
from stores.files import is_local
from stores.index import grouped
from stores.shards import ArrayShard, Rows

if TYPE_CHECKING:
    from stores.sets import ArraySet, Located

MAX_MAPS = 30_000  # of all selections together; Linux allows a process 65,530
BLANK = -1  # in place of a shard's number, for a row of zeros
_open_maps: weakref.WeakValueDictionary[int, Rows] = weakref.WeakValueDictionary()  # to count them


class Selection:
    """Rows of an array set, numbered from 0. They stay readable while the store is extended or compacted.

    Shards on a local disk are memory-mapped, as long as the process may have more maps. The rows of any others come by
    plain reads, and are looked up again when a writer has replaced their shard.
    """

    def __init__(self, arrays: "ArraySet", keys: np.ndarray, blank: np.ndarray, mapped: bool) -> None:
        self.shape = arrays.shape
        self.dtype = arrays.dtype
        self.scales = np.zeros(len(keys), np.float32) if self.dtype == np.uint8 else None
        self._arrays = arrays
        self._keys = keys
        self._may_map = mapped and is_local(arrays.folder)
        self._reads_removed_as_zeros = mapped  # as for training, which `remove` must not end

        # By the number of a shard:
        self._shards: list[ArrayShard] = []
        self._maps: dict[int, Rows] = {}
        self._features = {BLANK: np.zeros((1, *self.shape), self.dtype)}

        # For each row of the selection:
        self._shard_numbers = np.full(len(keys), BLANK)
        self._shard_rows = np.zeros(len(keys), np.int64)
        self._is_mapped = np.ones(len(keys), bool)
        self._is_checked = blank.copy()
        self._locate(np.flatnonzero(~blank))

    def __reduce__(self) -> tuple:
        return self._arrays.select_unless_removed, (self._keys,)  # the copy maps the store afresh

    def __len__(self) -> int:
        return len(self._keys)

    def gather(self, indices: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Copy these rows in their stored dtype. No row is returned before its checksum has been checked."""
        indices = _row_numbers(indices)
        out = np.empty((len(indices), *self.shape), self.dtype) if out is None else out[: len(indices)]
        self._read_unmapped(indices, out)
        self._copy_mapped(indices, out)
        return out

    def read(self, indices: np.ndarray | None = None) -> np.ndarray:
        """All rows, or these, as float16."""
        indices = np.arange(len(self)) if indices is None else _row_numbers(indices).astype(np.int64)
        was_blank = self._shard_numbers[indices] == BLANK
        values = self.gather(indices)
        is_blank = self._shard_numbers[indices] == BLANK
        just_removed = indices[is_blank & ~was_blank]
        if len(just_removed) and not self._reads_removed_as_zeros:
            first = int(just_removed[0])
            raise Absent(f"{self._keys[first].decode()} was removed while it was being read.", first)
        return values if self.scales is None else _dequantised(values, self.scales[indices])

    def _locate(self, indices: np.ndarray) -> None:
        """Find the shard of each of these rows, and its row there."""

        def add_shards(found: Iterator["Located[ArrayShard]"]) -> None:
            for shard, rows, places in found:
                self._add_shard(shard, rows, indices[places])

        self._arrays.read(self._keys[indices], add_shards)

    def _add_shard(self, shard: ArrayShard, shard_rows: np.ndarray, indices: np.ndarray) -> None:
        number = len(self._shards)
        self._shards.append(shard)
        is_mapped = self._may_map and len(_open_maps) < MAX_MAPS
        if is_mapped:
            mapped = shard.map()
            _open_maps[id(mapped)] = mapped
            self._maps[number] = mapped
            self._features[number] = mapped.features
        if self.scales is not None:
            self.scales[indices] = shard.scales()[shard_rows]
        self._shard_numbers[indices] = number
        self._shard_rows[indices] = shard_rows
        self._is_mapped[indices] = is_mapped

    def _locations(self, indices: np.ndarray) -> Iterator[tuple[int, int]]:
        """The shard's number and the row in that shard, for each of these rows."""
        return zip(self._shard_numbers[indices].tolist(), self._shard_rows[indices].tolist(), strict=True)

    def _copy_mapped(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Fill the positions of `out` whose rows are memory-mapped or blank."""
        positions = np.flatnonzero(self._is_mapped[indices])
        wanted = indices[positions]
        self._check_mapped(wanted)
        for position, (number, row) in zip(positions.tolist(), self._locations(wanted), strict=True):
            out[position] = self._features[number][row]

    def _check_mapped(self, indices: np.ndarray) -> None:
        """Check the key and the checksum of each row, the first time that it is read."""
        unchecked = indices[~self._is_checked[indices]]
        for key, (number, row) in zip(self._keys[unchecked].tolist(), self._locations(unchecked), strict=True):
            mapped = self._maps[number]
            if mapped.keys[row] != key or mapped.checksum(row) != mapped.checksums[row]:
                raise damaged(self._shards[number].path, f"row {row} fails its checksum")
        self._is_checked[unchecked] = True

    def _read_unmapped(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Fill the other positions of `out` by plain reads, a shard at a time."""
        unmapped = np.flatnonzero(~self._is_mapped[indices])
        if not len(unmapped):
            return
        for number, members in grouped(self._shard_numbers[indices[unmapped]]):
            shard = self._shards[number]
            positions = unmapped[members]
            wanted = indices[positions]
            try:
                rows = shard.take(self._shard_rows[wanted])
            except FileNotFoundError:
                self._locate_unmapped_again()
                return self._read_unmapped(indices, out)
            if (rows.keys != self._keys[wanted]).any():
                raise damaged(shard.path, "it has other rows than the index says")
            out[positions] = rows.features

    def _locate_unmapped_again(self) -> None:
        """Call this when a writer has replaced shards. A picture that it removed is blank from now on."""
        unmapped = np.flatnonzero(~self._is_mapped)

        def locate(removed: frozenset[str]) -> None:
            is_removed = removals.among(self._keys[unmapped], removed)
            self._make_blank(unmapped[is_removed])
            self._locate(unmapped[~is_removed])

        removals.despite(self._arrays.folder.parent, locate)

    def _make_blank(self, indices: np.ndarray) -> None:
        self._shard_numbers[indices] = BLANK
        self._shard_rows[indices] = 0
        self._is_mapped[indices] = True
        self._is_checked[indices] = True


def _row_numbers(indices: np.ndarray) -> np.ndarray:
    """An array of row numbers, from a list or an array of them, or from a boolean mask."""
    if len(indices) == 0:
        return np.arange(0)
    indices = np.asarray(indices)
    return np.flatnonzero(indices) if indices.dtype == bool else indices


def _dequantised(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """uint8 rows times their scales, as float16. Each row uses a lookup table, as NumPy converts to float16 slowly."""
    out = np.empty(codes.shape, np.float16)
    for row, scale in enumerate(scales):
        table = (np.arange(256) * scale).astype(np.float16)
        table.take(codes[row], out=out[row], mode="clip")
    return out
