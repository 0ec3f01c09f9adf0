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
    """The keys of a lookup that are in one shard: their rows there, and their places among the keys asked for."""

    shard: S
    rows: np.ndarray
    places: np.ndarray


class FeatureSet(Generic[S]):
    """A folder of shards with its index.

    Lookups go through the saved index. When one misses, the folder is searched for shards that the index lacks.
    """

    shard_type: type[S]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shard_folder = ShardFolder(folder, self.shard_type)
        self._index = Index.load(folder.parent / FOLDER / folder.name)

    def refresh(self) -> Index:
        """Bring the index in memory up to date with the folder, and return it."""
        index = self._shard_folder.updated(self._index.latest())
        self._index = index
        return index

    def save_index(self, in_one_segment: bool = False, deduplicated_below: int | None = None) -> None:
        """Bring the index up to date with the folder, and save it. The caller holds the store's lock."""
        index = self._shard_folder.updated(self._index.latest(), may_save=True)
        index = self._shard_folder.rebalance(index)
        if deduplicated_below is not None and deduplicated_below != index.deduplicated_below:
            index = replace(index, deduplicated_below=deduplicated_below, is_saved=False)
        self._index = index.save(in_one_segment)

    @property
    def damage(self) -> list[DamagedStore]:
        """One error for each new file that could not be indexed."""
        self.refresh()
        return list(self._shard_folder.damage.values())

    def require_undamaged(self) -> None:
        """Raise the error for the first shard that could not be indexed, if there is one."""
        if damage := self.damage:
            raise damage[0]

    def __len__(self) -> int:
        """The number of rows. A key can have two after an interrupted `compact`."""
        return self.refresh().count

    def shard(self, name: str) -> S:
        return self.shard_type(self.folder / name)

    def has(self, hashes: Hashes) -> np.ndarray:
        """A mask of the hashes that have a row."""
        return self.retrying(lambda index: index.has(packed(hashes)), self.refresh())

    def had(self, hashes: Hashes) -> np.ndarray:
        """Like `has`, but it does not look for new shards first. It is for a worker that asks often."""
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
        for batch in _batches(index, names):
            shards = [self.shard(name) for name in batch]
            files, rows = index.first(packed(join([shard.keys for shard in shards])))
            start = 0
            for name, shard in zip(batch, shards, strict=True):
                stop = start + len(shard.keys)
                leads_to_shard = files[start:stop] == index.files[name].id
                leads_to_row = rows[start:stop] == np.arange(len(shard.keys))
                yield shard, leads_to_shard & leads_to_row
                start = stop

    def key_batches(self, names: Iterable[str] | None = None) -> Iterator[np.ndarray]:
        """The keys of all the shards, or of these, in batches."""
        for batch in _batches(self.refresh(), names):
            yield join([self.shard(name).keys for name in batch])

    def lacking(self, origin: "FeatureSet") -> Iterator[np.ndarray]:
        """The keys of `origin` that this set has no row for, in batches. The caller may add them as they come."""
        ours = self.refresh()
        theirs = origin.refresh()
        if ours.fingerprint == theirs.fingerprint:
            return
        # Shards that were written together have the same keys, and need not be read.
        has_same_keys = np.isin(theirs.files.key_sums, ours.files.key_sums)
        for keys in origin.key_batches(theirs.files.where(~has_same_keys)):
            missing = keys[~self.has(keys)]
            if len(missing):
                _, first_places = np.unique(missing, return_index=True)
                yield missing[np.sort(first_places)]

    def read(self, keys: np.ndarray, read: Callable[[Iterator[Located[S]]], T]) -> T:
        """Call `read` with the locations of these keys, and call it again if a writer moves them meanwhile."""

        def attempt(index: Index) -> T:
            files, rows = index.first(packed(keys))
            if (files < 0).any():
                index = self.refresh()
                files, rows = index.first(packed(keys))
            if (files < 0).any():
                raise self._absence_error(keys, files < 0)
            return read(
                Located(self.shard(index.files.name_of(file)), rows[places], places) for file, places in grouped(files)
            )

        return self.retrying(attempt, self._index)

    def _absence_error(self, keys: np.ndarray, is_absent: np.ndarray) -> Pool5Error:
        """A damaged shard, if there is one, is the likeliest reason why keys are absent."""
        if damage := list(self._shard_folder.damage.values()):
            return damage[0]
        first = int(is_absent.argmax())
        return Absent(
            f"{self.folder} has no row for {is_absent.sum():,} of the images asked for (the first has content "
            f"hash {keys[first].decode()}). Run `pool5 extract --features {self.folder.name}` on their crawl; "
            "if it has been run, a shard is missing: run `pool5 verify`.",
            first,
        )


def _batches(index: Index, names: Iterable[str] | None) -> Iterator[list[str]]:
    """The names of all the indexed shards, or of these, in batches of about KEYS_AT_ONCE keys."""
    indexed = index.files.names if names is None else [name for name in names if name in index.files]
    return batched(indexed, lambda name: index.files[name].entries, KEYS_AT_ONCE)


class ArraySet(FeatureSet[ArrayShard]):
    """A set of arrays of one shape and type."""

    shard_type = ArrayShard

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(folder)
        self.shape = shape
        self.dtype = np.dtype(dtype)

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
        """Like `select`, but removed pictures read as zeros, so that `remove` does not end a training run."""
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
            located = list(found)
            if not located:
                return pa.table({name: [] for name in COLUMNS})
            by_shard = pa.concat_tables([shard.take(rows) for shard, rows, _ in located])
            order = np.concatenate([places for _, _, places in located])
            table = by_shard.take(np.argsort(order))
            is_wrong = as_keys(table["content_hash"]) != keys
            if is_wrong.any():
                culprit = next(shard for shard, _, places in located if is_wrong[places].any())
                raise damaged(culprit.path, "it has other rows than the index says")
            return table

        return self.read(keys, read)

    def tags(self, hashes: Hashes) -> list[list[Tag]]:
        return to_tags(self.table(hashes))


def open_set(folder: Path, recipe: dict) -> ArraySet | TagSet:
    if recipe["kind"] == "tags":
        return TagSet(folder)
    return ArraySet(folder, tuple(recipe["shape"]), recipe["dtype"])
