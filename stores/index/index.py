"""The index itself: a few sorted segments, and the list of the files that they describe."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stores.batches import batched
from stores.errors import DamagedStore, damaged
from stores.files import clear_temporaries, gone_as_missing, names_in, read_json_gz, version_of, write_json_gz
from stores.index import segments
from stores.index.files import Files, Indexed
from stores.index.segments import ENTRY, NO_ENTRIES, Segment, SegmentFile

FOLDER = ".index"  # of a store. It has a folder for the catalog and one for each feature set.
STATE = "files.json.gz"
MOST_UNSAVED = 2_000_000  # entries that a writer holds in memory
MOST_MERGED = 4_000_000  # entries that a small run rewrites, so that its time never depends on the history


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
    return int(np.ascontiguousarray(keys).view(np.uint64).sum())


def grouped(values: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
    """Each distinct value, such as a file's id, with the places that have it."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


@dataclass(frozen=True, eq=False)
class Index:
    """It never changes, so threads can share it. A reader adds in memory the files that no writer has saved."""

    folder: Path
    files: Files = field(default_factory=Files)
    segments: tuple[Segment, ...] = ()
    next_id: int = 0
    notes: Mapping[str, object] = field(default_factory=dict)  # its owner's, which are saved with it
    tidied: int = 0  # the files with lower ids have been checked for keys that older files have too
    version: object = None  # of the saved state that it started from
    is_saved: bool = True
    added: int = 0  # entries, since it was loaded

    @classmethod
    def load(cls, folder: Path) -> "Index":
        """What is saved. An index that is missing or cannot be opened is empty."""
        while True:
            version = version_of(folder / STATE)
            with suppress(FileNotFoundError, DamagedStore), gone_as_missing():
                return cls._read(folder, version)
            if version_of(folder / STATE) == version:  # or else a writer has just replaced it
                return cls(folder, version=version)

    @classmethod
    def _read(cls, folder: Path, version: object) -> "Index":
        state = read_json_gz(folder / STATE)
        files = Files(state["names"], state["columns"])
        on_disk = tuple(SegmentFile(folder / name) for name in state["segments"])
        return cls(folder, files, on_disk, state["next_id"], state["notes"], state["tidied"], version)

    def latest(self) -> "Index":
        """This one, or what a writer has saved since it was loaded."""
        return self if version_of(self.folder / STATE) == self.version else self.load(self.folder)

    @property
    def count(self) -> int:
        return int(self.files.entries.sum())

    @property
    def size(self) -> int:
        """Of the files, in bytes."""
        return int(self.files.sizes.sum())

    @property
    def fingerprint(self) -> tuple[int, int]:
        """Equal for two indexes that have the same keys, each as often."""
        return self.count, int(self.files.key_sums.sum())

    @cached_property
    def _is_live(self) -> np.ndarray:
        return self._mask(self.files.ids)

    def _mask(self, ids: np.ndarray | list[int]) -> np.ndarray:
        mask = np.zeros(self.next_id, bool)
        mask[ids] = True
        return mask

    def find(self, low: np.ndarray, high: np.ndarray | None = None, among: Collection[str] | None = None) -> Hits:
        """Every entry with one of these keys or, with `high`, in one of these ranges. `among` names the files."""
        counted = self._is_live if among is None else self._mask([self.files[name].id for name in among])
        order = np.argsort(low)  # probes in order stay in the CPU's cache
        high = (low if high is None else high)[order]
        low = low[order]
        found, queries = [NO_ENTRIES], [order[:0]]
        with gone_as_missing():
            for segment in self.segments:
                for entries, numbers in segment.find(low, high):
                    kept = counted[entries["file"]]
                    found.append(entries[kept])
                    queries.append(order[numbers[kept]])
        entries = np.concatenate(found)
        return Hits(np.concatenate(queries), entries["file"].astype(np.int64), entries["row"].astype(np.int64))

    def first(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each key, the id of the oldest file that has it (-1 if none does) and its row there."""
        distinct, places = np.unique(keys, return_inverse=True)
        hits = self.find(distinct)
        absent = np.iinfo(np.int64).max
        best = np.full(len(distinct), absent)
        np.minimum.at(best, hits.queries, hits.files << 32 | hits.rows)
        best = best[places]
        return np.where(best == absent, -1, best >> 32), best & 0xFFFFFFFF

    def has(self, keys: np.ndarray) -> np.ndarray:
        return self.first(keys)[0] >= 0

    def without(self, names: Collection[str]) -> "Index":
        return replace(self, files=self.files.without(names), is_saved=False) if names else self

    def renamed(self, moves: Mapping[str, str]) -> "Index":
        return replace(self, files=self.files.renamed(moves), is_saved=False) if moves else self

    def with_notes(self, notes: Mapping[str, object]) -> "Index":
        return self if notes == self.notes else replace(self, notes=notes, is_saved=False)

    def with_files(self, new: Iterable[NewFile], may_save: bool = False) -> "Index":
        """With `may_save`, for the store's writer, memory stays bounded however many files there are."""
        index = self
        for group in batched(new, lambda file: len(file.keys), MOST_UNSAVED // 4):
            index = index._with_group(group)
            if may_save and index.unsaved >= MOST_UNSAVED:
                index = index.save()
        return index

    @property
    def unsaved(self) -> int:
        return sum(segment.count for segment in self.segments if segment.name is None)

    def _with_group(self, group: list[NewFile]) -> "Index":
        new = {}
        parts = []
        for number, file in enumerate(group, self.next_id):
            entries = np.empty(len(file.keys), ENTRY)
            entries["key"] = file.keys
            entries["file"] = number
            entries["row"] = file.rows
            parts.append(entries)
            new[file.name] = Indexed(number, len(entries), file.size, key_sum(file.keys))
        newest = Segment(segments.in_order(parts))
        added = self.added + newest.count
        older = list(self.segments)
        while older and older[-1].name is None and older[-1].count <= newest.count < MOST_MERGED:
            newest = Segment(np.concatenate(list(segments.merged([older.pop(), newest]))))
        next_id = self.next_id + len(group)
        files = self.files.plus(new)
        return replace(self, files=files, segments=(*older, newest), next_id=next_id, is_saved=False, added=added)

    def save(self, in_one_segment: bool = False) -> "Index":
        """Write it to disk. The caller holds the store's lock."""
        to_merge = self._to_merge(in_one_segment)
        if self.is_saved and not to_merge:
            return self
        kept = [segment for segment in self.segments if segment not in to_merge]
        if to_merge:
            live = (chunk[self._is_live[chunk["file"]]] for chunk in segments.merged(to_merge))
            kept.append(segments.write(self.folder, live))
        names = [segment.name for segment in kept]
        state = {
            "names": self.files.names,
            "columns": self.files.columns.tolist(),
            "segments": names,
            "next_id": self.next_id,
            "notes": self.notes,
            "tidied": self.tidied,
        }
        write_json_gz(self.folder / STATE, state)
        for name in set(names_in(self.folder, segments.SUFFIX)).difference(names):
            (self.folder / name).unlink()
        clear_temporaries(self.folder)
        version = version_of(self.folder / STATE)
        return replace(self, segments=tuple(kept), version=version, is_saved=True)

    def _to_merge(self, in_one_segment: bool) -> list[Segment]:
        """Those in memory, and the saved ones of about their size. Sizes then double, so segments stay few."""
        total = sum(segment.count for segment in self.segments)
        is_untidy = len(self.segments) > 1 or total > self.count
        if (in_one_segment and is_untidy) or total > 2 * self.count:
            return list(self.segments)
        chosen = [segment for segment in self.segments if segment.name is None]
        count = self.unsaved
        limit = max(MOST_MERGED, 8 * self.added)
        for segment in sorted((segment for segment in self.segments if segment.name), key=lambda s: s.count):
            if chosen and segment.count <= 2 * count and count + segment.count <= limit:
                chosen.append(segment)
                count += segment.count
        return chosen

    @classmethod
    def check(cls, folder: Path) -> None:
        """Read all that is saved, and raise DamagedStore if any of it is wrong."""
        while (version := version_of(folder / STATE)) is not None:
            try:
                with gone_as_missing():
                    for segment in cls._read(folder, version).segments:
                        for _ in segments.merged([segment]):
                            pass
                return
            except FileNotFoundError:
                if version_of(folder / STATE) == version:
                    raise damaged(folder, "one of its files is missing") from None
