"""A feature set: a folder of shards, looked up by content hash."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from stores import removals
from stores.errors import DamagedStore, Pool5Error, damaged
from stores.files import names_in, read_all
from stores.keys import KEY, Hashes, KeyIndex, as_keys, join
from stores.shards import ArrayShard, Rows
from stores.tags import Tag, TagShard, to_tags

S = TypeVar("S", ArrayShard, TagShard)
T = TypeVar("T")
MAX_MAPS = 30_000  # Linux allows a process 65,530
_BLANK = -1  # in place of a shard's number, for a row of zeros


class Absent(Pool5Error):
    """A feature set has no row for the hash at `index`."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class _Snapshot(Generic[S]):
    """The shards that a folder held at one moment. It never changes, so threads can share it."""

    def __init__(self, found: list[S | DamagedStore]) -> None:
        self.shards: list[S] = [shard for shard in found if not isinstance(shard, DamagedStore)]
        self.damage = [error for error in found if isinstance(error, DamagedStore)]
        self.starts = np.cumsum([0] + [len(shard.keys) for shard in self.shards])

    def keys(self) -> np.ndarray:
        return join([shard.keys for shard in self.shards])

    @cached_property
    def index(self) -> KeyIndex:
        return KeyIndex(self.keys())


class FeatureSet(Generic[S]):
    """The shards that a folder held when it was last listed. A lookup that misses lists it again."""

    shard_type: type[S]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.refresh()

    def refresh(self) -> _Snapshot[S]:
        def load(path: Path) -> S | DamagedStore:
            try:
                return self.shard_type(path)
            except DamagedStore as error:
                return error

        snapshot: _Snapshot[S] = _Snapshot(read_all(self.folder, self.shard_type.suffix, load))
        self._now: _Snapshot[S] = snapshot
        return snapshot

    @property
    def shards(self) -> list[S]:
        return self._now.shards

    @property
    def damage(self) -> list[DamagedStore]:
        """One error for each file that could not be opened."""
        return self._now.damage

    @property
    def keys(self) -> np.ndarray:
        """Every row's key, shard after shard. A key can repeat after an interrupted `compact`."""
        return self._now.keys()

    @property
    def index(self) -> KeyIndex:
        return self._now.index

    def __len__(self) -> int:
        return int(self._now.starts[-1])

    def has(self, hashes: Hashes) -> np.ndarray:
        """Which hashes have a row, counting shards written since the last listing."""
        held = self.index.has(hashes)
        if held.all() or names_in(self.folder, self.shard_type.suffix) == [shard.path.name for shard in self.shards]:
            return held
        return self.refresh().index.has(hashes)

    def distinct(self) -> Iterator[tuple[S, np.ndarray]]:
        """Each shard, with a mask of the rows that lookups use: every key is in exactly one mask."""
        now = self._now
        used = now.index.find(now.keys()) == np.arange(now.starts[-1])
        for shard, start in zip(now.shards, now.starts, strict=False):
            yield shard, used[start : start + len(shard.keys)]

    def _read(self, hashes: Hashes, read: Callable[[list[S], np.ndarray, np.ndarray], T]) -> T:
        """Call `read` with the shards, and the shard number and row of each hash."""
        keys, now, fresh = as_keys(hashes), self._now, False
        while True:
            at = now.index.find(keys)
            if at.min(initial=0) >= 0:
                numbers = np.searchsorted(now.starts, at, side="right") - 1
                try:
                    return read(now.shards, numbers, at - now.starts[numbers])
                except FileNotFoundError:  # compacted since the listing
                    pass
            elif fresh and now.damage:
                raise now.damage[0]
            elif fresh:
                first = int(at.argmin())
                raise Absent(
                    f"{self.folder} has no row for {(at < 0).sum():,} of the images asked for (the first has content "
                    f"hash {keys[first].decode()}). Run `pool5 extract --features {self.folder.name}` on their crawl; "
                    "if it has been run, a shard is missing: run `pool5 verify`.",
                    first,
                )
            now, fresh = self.refresh(), True


class Selection:
    """Chosen rows of a feature set, numbered from 0. They stay readable while the store is extended or compacted."""

    def __init__(
        self,
        arrays: "ArraySet",
        keys: np.ndarray,
        maps: dict[int, tuple[Path, Rows]],
        shards: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        self.shape, self.dtype = arrays.shape, arrays.dtype
        self._folder, self._keys = arrays.folder, keys
        self._maps, self._shards, self._rows = maps, shards, rows
        self._features = {number: mapped.features for number, (_, mapped) in maps.items()}
        self._checked = shards == _BLANK
        self.scales: np.ndarray | None = None
        if self.dtype == np.uint8:
            scales = [maps[shard][1].scales[row] for shard, row in self._places(slice(None))]  # type: ignore[index]
            self.scales = np.array(scales, np.float32)

    def __reduce__(self) -> tuple:
        return _select_again, (self._folder, self.shape, self.dtype.name, self._keys)  # the copy maps the store afresh

    def __len__(self) -> int:
        return len(self._rows)

    def _places(self, indices: np.ndarray | slice) -> Iterator[tuple[int, int]]:
        return zip(self._shards[indices].tolist(), self._rows[indices].tolist(), strict=True)

    def gather(self, indices: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Copy rows as they are stored. Each row's checksum is checked the first time it is read."""
        indices = np.arange(0) if len(indices) == 0 else np.asarray(indices)
        indices = np.flatnonzero(indices) if indices.dtype == bool else indices
        unchecked = indices[~self._checked[indices]]
        for shard, row in self._places(unchecked):
            path, mapped = self._maps[shard]
            if mapped.checksum(row) != mapped.checksums[row]:
                raise damaged(path, f"row {row} fails its checksum")
        self._checked[unchecked] = True
        out = np.empty((len(indices), *self.shape), self.dtype) if out is None else out[: len(indices)]
        for position, (shard, row) in enumerate(self._places(indices)):
            out[position] = self._features[shard][row]
        return out

    def read(self) -> np.ndarray:
        """All rows, as float16."""
        values = self.gather(np.arange(len(self)))
        if self.scales is None:
            return values
        out = np.empty(values.shape, np.float16)
        for row, scale in enumerate(self.scales):  # a table per row, as numpy converts to float16 slowly
            (np.arange(256) * scale).astype(np.float16).take(values[row], out=out[row], mode="clip")
        return out


class ArraySet(FeatureSet[ArrayShard]):
    shard_type = ArrayShard

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(folder)
        self.shape, self.dtype = shape, np.dtype(dtype)

    def select(self, hashes: Hashes, blank: np.ndarray | None = None) -> Selection:
        """The rows of these hashes. Those in the mask `blank` are not looked up, and read as zeros."""
        keys = as_keys(hashes).copy()
        wanted = np.ones(len(keys), bool) if blank is None else ~blank

        def read(files: list[ArrayShard], shards: np.ndarray, rows: np.ndarray) -> Selection:
            numbers = np.unique(shards).tolist()
            if len(numbers) > MAX_MAPS:
                raise Pool5Error(f"These rows lie in {len(numbers):,} shards, too many to map. Run `pool5 compact`.")
            maps = {number: (files[number].path, files[number].map()) for number in numbers}
            for path, mapped in maps.values():
                if mapped.features.shape[1:] != self.shape or mapped.features.dtype != self.dtype:
                    raise damaged(path, "its rows are not of the shape and type that store.json gives")
            maps[_BLANK] = self.folder, self._zeros()
            all_shards, all_rows = np.full(len(keys), _BLANK), np.zeros(len(keys), np.int64)
            all_shards[wanted], all_rows[wanted] = shards, rows
            return Selection(self, keys, maps, all_shards, all_rows)

        return self._read(keys[wanted], read)

    def _zeros(self) -> Rows:
        features = np.zeros((1, *self.shape), self.dtype)
        return Rows(np.zeros(1, KEY), np.zeros(1, np.uint64), features, np.zeros(1, np.float32))


def _select_again(folder: Path, shape: tuple[int, ...], dtype: str, keys: np.ndarray) -> Selection:
    """Unpickle a selection. Pictures removed meanwhile are zeros, so that `remove` does not end a training run."""
    arrays = ArraySet(folder, shape, dtype)
    return removals.despite(folder.parent, lambda removed: arrays.select(keys, removals.among(keys, removed)))


class TagSet(FeatureSet[TagShard]):
    shard_type = TagShard

    def tags(self, hashes: Hashes) -> list[list[Tag]]:
        def read(files: list[TagShard], shards: np.ndarray, rows: np.ndarray) -> list[list[Tag]]:
            found: dict[int, list[Tag]] = {}
            order = np.argsort(shards, kind="stable")
            numbers, starts = np.unique(shards[order], return_index=True)
            for number, places in zip(numbers, np.split(order, starts[1:]), strict=False):
                found.update(zip(places.tolist(), to_tags(files[number].take(rows[places])), strict=True))
            return [found[place] for place in range(len(rows))]

        return self._read(hashes, read)
