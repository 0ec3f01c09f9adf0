"""Segments: sorted arrays of index entries, in memory or in a write-once file.

A file holds the entries in blocks, then each block's first key and checksum, then a trailer. A lookup reads only the
blocks that it needs, with plain reads: the pages of a memory map would count as the reader's memory, and would kill
it when another host deletes the file.
"""

import math
import os
import struct
import uuid
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from stores.errors import damaged
from stores.files import atomic_path
from stores.keys import PACKED

ENTRY = np.dtype([("key", PACKED), ("file", "<u4"), ("row", "<u4")])
BLOCK_SUMMARY = np.dtype([("first_key", PACKED), ("checksum", "<u8")])
TRAILER = struct.Struct("<QQ")  # the number of entries, and the checksum of the block summaries
SUFFIX = ".keys"
BLOCK = 256  # entries
BLOCK_BYTES = BLOCK * ENTRY.itemsize
BLOCKS_AT_ONCE = 2048
NO_ENTRIES = np.empty(0, ENTRY)


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in all these ranges, end to end, and for each number the range that it came from."""
    counts = stops - starts
    origins = np.repeat(np.arange(len(counts)), counts)
    shifts = stops - counts.cumsum()  # from a number's place in the result to its value
    return np.arange(len(origins)) + shifts[origins], origins


def in_order(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join arrays of entries, and sort them by key."""
    entries = np.concatenate([NO_ENTRIES, *parts])
    return entries[np.argsort(entries["key"], kind="stable")]


class Segment:
    """Entries in the order of their keys, held in memory."""

    name: str | None = None  # of its file
    is_saved = False

    def __init__(self, entries: np.ndarray) -> None:
        self._entries = entries
        self.count = len(entries)
        self.first_keys = entries["key"][::BLOCK].copy()  # of each block

    def blocks(self, numbers: np.ndarray) -> np.ndarray:
        """The entries of these blocks, whose numbers must rise."""
        data = [self._read_blocks(first, stop) for first, stop in _consecutive_ranges(numbers)]
        return np.frombuffer(b"".join(data), ENTRY)

    def _read_blocks(self, first: int, stop: int) -> bytes:
        return self._entries[first * BLOCK : stop * BLOCK].tobytes()

    def find(self, low: np.ndarray, high: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The entries from each `low` key to its `high` key inclusive, and for each the number of its query."""
        first_blocks = np.maximum(np.searchsorted(self.first_keys, low) - 1, 0)
        stop_blocks = np.searchsorted(self.first_keys, high, "right")
        needed, _ = _expand_ranges(first_blocks, stop_blocks)
        needed.sort()
        needed = needed[np.diff(needed, prepend=-1) > 0]  # several times faster than np.unique
        for start in range(0, len(needed), BLOCKS_AT_ONCE):
            numbers = needed[start : start + BLOCKS_AT_ONCE]
            queries = np.flatnonzero((first_blocks <= numbers[-1]) & (stop_blocks > numbers[0]))
            entries = self.blocks(numbers)
            keys = entries["key"].copy()
            starts = np.searchsorted(keys, low[queries])
            stops = np.searchsorted(keys, high[queries], "right")
            places, origins = _expand_ranges(starts, stops)
            yield entries[places], queries[origins]

    def between(self, low: bytes, above: bytes | None) -> np.ndarray:
        """The entries from the key `low` up to, but not including, the key `above`. None means to the end."""
        first_block = max(int(np.searchsorted(self.first_keys, low)) - 1, 0)
        stop_block = len(self.first_keys) if above is None else int(np.searchsorted(self.first_keys, above))
        entries = self.blocks(np.arange(first_block, stop_block))
        start = np.searchsorted(entries["key"], low)
        stop = None if above is None else np.searchsorted(entries["key"], above)
        return entries[start:stop]


def _consecutive_ranges(numbers: np.ndarray) -> Iterable[tuple[int, int]]:
    """The start and the stop of each run of consecutive numbers."""
    if not len(numbers):
        return []
    gaps = np.flatnonzero(np.diff(numbers) > 1)
    starts = numbers[np.append(0, gaps + 1)]
    stops = numbers[np.append(gaps, -1)] + 1
    return zip(starts.tolist(), stops.tolist(), strict=True)


class SegmentFile(Segment):
    """A segment on disk. It stays open, so that it can still be read once a writer has merged and deleted it."""

    is_saved = True

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        trailer_start = os.fstat(self._descriptor).st_size - TRAILER.size
        if trailer_start < 0:
            raise damaged(path, "it fails its checksum")
        self.count, checksum = TRAILER.unpack(os.pread(self._descriptor, TRAILER.size, trailer_start))
        summaries_start = min(self.count * ENTRY.itemsize, trailer_start)  # a damaged count can be anything
        data = os.pread(self._descriptor, trailer_start - summaries_start, summaries_start)
        if xxh3_64_intdigest(data) != checksum:
            raise damaged(path, "it fails its checksum")
        summaries = np.frombuffer(data, BLOCK_SUMMARY)
        self.first_keys = summaries["first_key"].copy()
        self._checksums = summaries["checksum"].copy()

    def _read_blocks(self, first: int, stop: int) -> bytes:
        start = first * BLOCK_BYTES
        end = min(stop * BLOCK, self.count) * ENTRY.itemsize
        return os.pread(self._descriptor, end - start, start)

    def blocks(self, numbers: np.ndarray) -> np.ndarray:
        entries = super().blocks(numbers)
        if _block_checksums(entries) != self._checksums[numbers].tolist():
            raise damaged(self._path, "a block fails its checksum")
        return entries


def _block_checksums(entries: np.ndarray) -> list[int]:
    data = entries.view(np.uint8).data
    return [xxh3_64_intdigest(data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)]


def merged(segments: Sequence[Segment]) -> Iterator[np.ndarray]:
    """The entries of all these segments in key order, about BLOCKS_AT_ONCE blocks at a time."""
    first_keys = np.sort(np.concatenate([np.empty(0, PACKED), *(segment.first_keys for segment in segments)]))
    cuts = np.unique(first_keys[BLOCKS_AT_ONCE::BLOCKS_AT_ONCE]).tolist()
    for low, above in zip([b"", *cuts], [*cuts, None], strict=True):
        yield in_order([segment.between(low, above) for segment in segments])


def write(folder: Path, chunks: Iterable[np.ndarray]) -> SegmentFile:
    """Write entries, which must come in key order, as a new segment file."""
    path = folder / f"{uuid.uuid4().hex}{SUFFIX}"
    summaries = [np.empty(0, BLOCK_SUMMARY)]
    count = 0
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        for entries in _in_whole_blocks(chunks):
            summary = np.empty(math.ceil(len(entries) / BLOCK), BLOCK_SUMMARY)
            summary["first_key"] = entries["key"][::BLOCK]
            summary["checksum"] = _block_checksums(entries)
            summaries.append(summary)
            file.write(entries.view(np.uint8).data)
            count += len(entries)
        data = np.concatenate(summaries).tobytes()
        file.write(data + TRAILER.pack(count, xxh3_64_intdigest(data)))
    return SegmentFile(path)


def _in_whole_blocks(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same entries, cut so that only the last piece ends inside a block."""
    rest = NO_ENTRIES
    for chunk in chunks:
        entries = np.concatenate([rest, chunk])
        whole = len(entries) // BLOCK * BLOCK
        yield entries[:whole]
        rest = entries[whole:]
    yield rest
