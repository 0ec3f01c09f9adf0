"""The Index class: a few sorted segments of entries, and the list of the files that they describe."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stores.batches import batched
from stores.errors import DamagedStore, damaged
from stores.files import clear_temporaries, names_in, read_json_gz, stale_as_missing, version_of, write_json_gz
from stores.index import segments
from stores.index.files import IndexedFile, IndexedFiles
from stores.index.segments import ENTRY, NO_ENTRIES, Segment, SegmentFile

FOLDER = ".index"  # of a store. It has a folder for the catalog and one for each feature set.
STATE = "files.json.gz"
MOST_UNSAVED = 2_000_000  # entries that a writer holds in memory
MOST_MERGED = 4_000_000  # entries that a small run rewrites, so that its time never depends on the history
_ROW_BITS = 32  # of an entry's row number


class NewFile(NamedTuple):
    """A file to index, with a key for each entry and the row that it leads to."""

    name: str
    size: int
    keys: np.ndarray
    rows: np.ndarray


class Hits(NamedTuple):
    """Entries that a lookup found: for each, the number of its query, the id of its file and its row."""

    queries: np.ndarray
    files: np.ndarray
    rows: np.ndarray


def key_sum(keys: np.ndarray) -> int:
    """A checksum of packed keys that does not depend on their order."""
    return int(np.ascontiguousarray(keys).view(np.uint64).sum())


def grouped(values: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
    """Each distinct value, such as a file's id, with the places that have it."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


@dataclass(frozen=True, eq=False)
class Index:
    """A lookup from keys to (file, row). It is immutable, so threads can share it: each change gives a new Index.

    Added files are indexed in memory until `save`, so a reader can add those that no writer has saved.
    """

    folder: Path
    files: IndexedFiles = field(default_factory=IndexedFiles)
    segments: tuple[Segment, ...] = ()
    next_id: int = 0
    folder_versions: Mapping[str, object] = field(default_factory=dict)  # as ShardFolder last listed them
    deduplicated_below: int = 0  # the files with lower ids have been checked for keys that older files have too
    version: object = None  # of the saved state that it was loaded from
    is_saved: bool = True
    added: int = 0  # entries, since it was loaded

    @classmethod
    def load(cls, folder: Path) -> "Index":
        """The saved index. One that is missing or cannot be opened is empty."""
        while True:
            version = version_of(folder / STATE)
            with suppress(FileNotFoundError, DamagedStore), stale_as_missing():
                return cls._read(folder, version)
            if version_of(folder / STATE) == version:  # or else a writer has just replaced it
                return cls(folder, version=version)

    @classmethod
    def _read(cls, folder: Path, version: object) -> "Index":
        state = read_json_gz(folder / STATE)
        return cls(
            folder=folder,
            files=IndexedFiles(state["names"], state["columns"]),
            segments=tuple(SegmentFile(folder / name) for name in state["segments"]),
            next_id=state["next_id"],
            folder_versions=state["notes"],
            deduplicated_below=state["tidied"],
            version=version,
        )

    def latest(self) -> "Index":
        """This one, or what a writer has saved since it was loaded."""
        return self if version_of(self.folder / STATE) == self.version else self.load(self.folder)

    @property
    def count(self) -> int:
        """The number of entries."""
        return int(self.files.entries.sum())

    @property
    def size(self) -> int:
        """The size of the indexed files, in bytes."""
        return int(self.files.sizes.sum())

    @property
    def fingerprint(self) -> tuple[int, int]:
        """Equal for two indexes that have the same keys, each as often."""
        return self.count, int(self.files.key_sums.sum())

    @cached_property
    def _is_live(self) -> np.ndarray:
        """By id, whether a file is still in the index."""
        return self._mask(self.files.ids)

    def _mask(self, ids: np.ndarray | list[int]) -> np.ndarray:
        mask = np.zeros(self.next_id, bool)
        mask[ids] = True
        return mask

    def find(self, low: np.ndarray, high: np.ndarray | None = None, among: Collection[str] | None = None) -> Hits:
        """Every entry with one of these keys or, with `high`, in one of these ranges. `among` limits the files."""
        is_searched = self._is_live if among is None else self._mask([self.files[name].id for name in among])
        order = np.argsort(low)  # probes in order stay in the CPU's cache
        low = low[order]
        high = low if high is None else high[order]
        found = [NO_ENTRIES]
        queries = [np.empty(0, np.intp)]
        with stale_as_missing():
            for segment in self.segments:
                for entries, sorted_queries in segment.find(low, high):
                    is_kept = is_searched[entries["file"]]
                    found.append(entries[is_kept])
                    queries.append(order[sorted_queries[is_kept]])
        entries = np.concatenate(found)
        return Hits(np.concatenate(queries), entries["file"].astype(np.int64), entries["row"].astype(np.int64))

    def first(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each key, the id of the oldest file that has it (-1 if none does) and its row there."""
        distinct, places = np.unique(keys, return_inverse=True)
        hits = self.find(distinct)
        # A file and a row are packed into one number, whose minimum is the first row of the oldest file.
        absent = np.iinfo(np.int64).max
        oldest = np.full(len(distinct), absent)
        np.minimum.at(oldest, hits.queries, (hits.files << _ROW_BITS) | hits.rows)
        oldest = oldest[places]
        files = np.where(oldest == absent, -1, oldest >> _ROW_BITS)
        rows = oldest & ((1 << _ROW_BITS) - 1)
        return files, rows

    def has(self, keys: np.ndarray) -> np.ndarray:
        files, _ = self.first(keys)
        return files >= 0

    def without(self, names: Collection[str]) -> "Index":
        return replace(self, files=self.files.without(names), is_saved=False) if names else self

    def renamed(self, moves: Mapping[str, str]) -> "Index":
        return replace(self, files=self.files.renamed(moves), is_saved=False) if moves else self

    def with_folder_versions(self, versions: Mapping[str, object]) -> "Index":
        return self if versions == self.folder_versions else replace(self, folder_versions=versions, is_saved=False)

    def with_files(self, new: Iterable[NewFile], may_save: bool = False) -> "Index":
        """Add files. The store's writer passes `may_save`, which bounds the memory however many files there are."""
        index = self
        for batch in batched(new, lambda file: len(file.keys), MOST_UNSAVED // 4):
            index = index._with_batch(batch)
            if may_save and index._unsaved_entries >= MOST_UNSAVED:
                index = index.save()
        return index

    @property
    def _unsaved_entries(self) -> int:
        return sum(segment.count for segment in self.segments if not segment.is_saved)

    def _with_batch(self, batch: list[NewFile]) -> "Index":
        by_id = dict(enumerate(batch, self.next_id))
        files = {
            file.name: IndexedFile(id, len(file.keys), file.size, key_sum(file.keys)) for id, file in by_id.items()
        }
        entries = segments.in_order([_entries_of(file, id) for id, file in by_id.items()])
        return replace(
            self,
            files=self.files.plus(files),
            segments=_with_segment(self.segments, Segment(entries)),
            next_id=self.next_id + len(batch),
            is_saved=False,
            added=self.added + len(entries),
        )

    def save(self, in_one_segment: bool = False) -> "Index":
        """Write the index to disk. The caller holds the store's lock."""
        to_merge = self._segments_to_merge(in_one_segment)
        if self.is_saved and not to_merge:
            return self
        kept = [segment for segment in self.segments if segment not in to_merge]
        if to_merge:
            live = (entries[self._is_live[entries["file"]]] for entries in segments.merged(to_merge))
            kept.append(segments.write(self.folder, live))
        names = [segment.name for segment in kept]
        state = {
            "names": self.files.names,
            "columns": self.files.columns.tolist(),
            "segments": names,
            "next_id": self.next_id,
            "notes": self.folder_versions,
            "tidied": self.deduplicated_below,
        }
        write_json_gz(self.folder / STATE, state)
        for name in set(names_in(self.folder, segments.SUFFIX)).difference(names):
            (self.folder / name).unlink()
        clear_temporaries(self.folder)
        version = version_of(self.folder / STATE)
        return replace(self, segments=tuple(kept), version=version, is_saved=True)

    def _segments_to_merge(self, in_one_segment: bool) -> list[Segment]:
        """Those in memory, and the saved ones of about their size. Sizes then double, so segments stay few."""
        entries_of_deleted_files = sum(segment.count for segment in self.segments) - self.count
        is_compact = len(self.segments) <= 1 and entries_of_deleted_files <= 0
        if (in_one_segment and not is_compact) or entries_of_deleted_files > self.count:
            return list(self.segments)
        chosen = [segment for segment in self.segments if not segment.is_saved]
        if not chosen:
            return []
        count = self._unsaved_entries
        limit = max(MOST_MERGED, 8 * self.added)
        saved = [segment for segment in self.segments if segment.is_saved]
        for segment in sorted(saved, key=lambda segment: segment.count):
            if segment.count <= 2 * count and count + segment.count <= limit:
                chosen.append(segment)
                count += segment.count
        return chosen

    @classmethod
    def check(cls, folder: Path) -> None:
        """Read all that is saved, and raise DamagedStore if any of it is wrong."""
        while (version := version_of(folder / STATE)) is not None:
            try:
                with stale_as_missing():
                    for segment in cls._read(folder, version).segments:
                        for _ in segments.merged([segment]):  # reading a block checks its checksum
                            pass
                return
            except FileNotFoundError:
                if version_of(folder / STATE) == version:  # or else a writer has just replaced it
                    raise damaged(folder, "one of its files is missing") from None


def _entries_of(file: NewFile, id: int) -> np.ndarray:
    entries = np.empty(len(file.keys), ENTRY)
    entries["key"] = file.keys
    entries["file"] = id
    entries["row"] = file.rows
    return entries


def _with_segment(older: tuple[Segment, ...], newest: Segment) -> tuple[Segment, ...]:
    """Append a segment in memory, merged with the last unsaved ones that are no larger, so that they stay few."""
    kept = list(older)
    while kept and not kept[-1].is_saved and kept[-1].count <= newest.count < MOST_MERGED:
        chunks = list(segments.merged([kept.pop(), newest]))
        newest = Segment(np.concatenate(chunks))
    return (*kept, newest)
