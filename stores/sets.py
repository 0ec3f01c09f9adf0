"""A feature set: a folder of shards, looked up by content hash."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from stores import removals
from stores.batches import batched
from stores.errors import Absent, DamagedStore, Pool5Error, damaged
from stores.index import FOLDER, Index, grouped
from stores.keys import Hashes, as_keys, join, packed
from stores.selection import Selection
from stores.shard_folder import ShardFolder
from stores.shards import ArrayShard
from stores.tags import COLUMNS, Tag, TagShard, to_tags

S = TypeVar("S", ArrayShard, TagShard)
T = TypeVar("T")
KEYS_AT_ONCE = 500_000  # that a pass over a whole set looks up together
ATTEMPTS = 100  # of a read whose shards a writer keeps replacing


class Located(NamedTuple, Generic[S]):
    """Some of the rows asked for: their shard, their rows in it, and their places among those asked for."""

    shard: S
    rows: np.ndarray
    places: np.ndarray


class FeatureSet(Generic[S]):
    """Lookups go through the saved index. One that misses looks at the folder for shards that the index lacks."""

    shard_type: type[S]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shards = ShardFolder(folder, self.shard_type)
        self._index = Index.load(folder.parent / FOLDER / folder.name)

    def refresh(self) -> Index:
        """Catch up with the folder."""
        self._index = index = self._shards.follow(self._index.latest())
        return index

    def save_index(self, in_one_segment: bool = False, tidied: int | None = None) -> None:
        """Catch up with the folder and save the index. The caller holds the store's lock."""
        index = self._shards.spread(self._shards.follow(self._index.latest(), may_save=True))
        if tidied not in (None, index.tidied):
            index = replace(index, tidied=tidied or 0, is_saved=False)
        self._index = index.save(in_one_segment)

    @property
    def damage(self) -> list[DamagedStore]:
        """One error for each new file that could not be indexed."""
        self.refresh()
        return list(self._shards.damage.values())

    def __len__(self) -> int:
        """Its rows. A key can have two after an interrupted `compact`."""
        return self.refresh().count

    def shard(self, name: str) -> S:
        return self.shard_type(self.folder / name)

    def has(self, hashes: Hashes) -> np.ndarray:
        return self.retrying(lambda index: index.has(packed(hashes)), self.refresh())

    def had(self, hashes: Hashes) -> np.ndarray:
        """`has` as of the last look at the index, for a worker that asks often and needs no news."""
        return self.retrying(lambda index: index.has(packed(hashes)), self._index)

    def retrying(self, job: Callable[[Index], T], index: Index | None = None) -> T:
        """Call `job`, and call it again with a fresh index if a writer has deleted a file under it."""
        for _ in range(ATTEMPTS - 1):
            try:
                return job(index or self.refresh())
            except FileNotFoundError:
                index = None
        return job(self.refresh())

    def distinct(self, names: Iterable[str] | None = None) -> Iterator[tuple[S, np.ndarray]]:
        """Each shard, or these, with a mask of the rows that lookups use: every key is in exactly one mask.

        It raises FileNotFoundError if a writer replaces a shard meanwhile: see `retrying`.
        """
        index = self.refresh()
        for group in _batches(index, index.files if names is None else names):
            shards = [self.shard(name) for name in group]
            files, rows = index.first(packed(join([shard.keys for shard in shards])))
            start = 0
            for name, shard in zip(group, shards, strict=True):
                own = slice(start, start := start + len(shard.keys))
                yield shard, (files[own] == index.files[name].id) & (rows[own] == np.arange(len(shard.keys)))

    def key_batches(self, names: Iterable[str] | None = None) -> Iterator[np.ndarray]:
        """The keys of all the shards, or of these, in batches."""
        index = self.refresh()
        for group in _batches(index, index.files if names is None else names):
            yield join([self.shard(name).keys for name in group])

    def lacking(self, origin: "FeatureSet") -> Iterator[np.ndarray]:
        """The keys of `origin` that this set has no row for, in batches. The caller may add them as they come."""
        mine, theirs = self.refresh(), origin.refresh()
        if mine.fingerprint == theirs.fingerprint:
            return
        has_twin = np.isin(theirs.files.key_sums, mine.files.key_sums)  # as when they were written together
        for keys in origin.key_batches(theirs.files.where(~has_twin)):
            keys = keys[~self.has(keys)]
            if len(keys):
                yield keys[np.sort(np.unique(keys, return_index=True)[1])]

    def read(self, keys: np.ndarray, read: Callable[[Iterator[Located[S]]], T]) -> T:
        """Call `read` with where the rows are, and again if a writer moves them meanwhile."""

        def attempt(index: Index) -> T:
            files, rows = index.first(packed(keys))
            if files.min(initial=0) < 0:
                index = self.refresh()
                files, rows = index.first(packed(keys))
            if files.min(initial=0) < 0:
                raise self._why_absent(keys, files < 0)
            return read(
                Located(self.shard(index.files.name_of(file)), rows[some], some) for file, some in grouped(files)
            )

        return self.retrying(attempt, self._index)

    def _why_absent(self, keys: np.ndarray, absent: np.ndarray) -> Pool5Error:
        first = int(absent.argmax())
        return next(iter(self._shards.damage.values()), None) or Absent(
            f"{self.folder} has no row for {absent.sum():,} of the images asked for (the first has content "
            f"hash {keys[first].decode()}). Run `pool5 extract --features {self.folder.name}` on their crawl; "
            "if it has been run, a shard is missing: run `pool5 verify`.",
            first,
        )


def _batches(index: Index, names: Iterable[str]) -> Iterator[list[str]]:
    return batched([name for name in names if name in index.files], lambda n: index.files[n].entries, KEYS_AT_ONCE)


class ArraySet(FeatureSet[ArrayShard]):
    """A set of arrays of one shape and type."""

    shard_type = ArrayShard

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(folder)
        self.shape, self.dtype = shape, np.dtype(dtype)

    def shard(self, name: str) -> ArrayShard:
        shard = super().shard(name)
        if shard.layout.shape != self.shape or shard.layout.dtype != self.dtype.name:
            raise damaged(shard.path, "its rows are not of the shape and type that store.json gives")
        return shard

    def select(self, hashes: Hashes, blank: np.ndarray | None = None, mapped: bool = True) -> Selection:
        """The rows of these hashes. Those in the mask `blank` are not looked up, and read as zeros.

        Rows that are read only once come sooner without `mapped`.
        """
        keys = as_keys(hashes).copy()
        return Selection(self, keys, np.zeros(len(keys), bool) if blank is None else blank, mapped)

    def select_unless_removed(self, keys: np.ndarray, mapped: bool = True) -> Selection:
        """Pictures that have been removed are zeros, so that `remove` does not end a training run."""
        root = self.folder.parent
        return removals.despite(root, lambda removed: self.select(keys, removals.among(keys, removed), mapped))

    def __reduce__(self) -> tuple:
        return ArraySet, (self.folder, self.shape, self.dtype.name)


class TagSet(FeatureSet[TagShard]):
    """A set of tags from one vocabulary."""

    shard_type = TagShard

    def table(self, hashes: Hashes) -> pa.Table:
        """The rows of these hashes, in this order."""
        keys = as_keys(hashes)

        def read(found: Iterator[Located[TagShard]]) -> pa.Table:
            tables, order = [], []
            for shard, rows, places in found:
                tables.append(shard.take(rows))
                order.append(places)
                if (as_keys(tables[-1]["content_hash"]) != keys[places]).any():
                    raise damaged(shard.path, "it has other rows than the index says")
            if not tables:
                return pa.table({name: [] for name in COLUMNS})
            return pa.concat_tables(tables).take(np.argsort(np.concatenate(order)))

        return self.read(keys, read)

    def tags(self, hashes: Hashes) -> list[list[Tag]]:
        return to_tags(self.table(hashes))


def open_set(folder: Path, recipe: dict) -> ArraySet | TagSet:
    return TagSet(folder) if recipe["kind"] == "tags" else ArraySet(folder, tuple(recipe["shape"]), recipe["dtype"])
