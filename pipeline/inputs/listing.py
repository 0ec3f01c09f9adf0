"""The list of files that `--images` names. It is sorted on disk, and read back in batches with each file once."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline.inputs import formats, metadata, system_folders
from pipeline.inputs.spool import Spool
from stores import catalog
from stores.errors import InputError

SCHEMA = pa.schema(
    [
        ("source", pa.string()),
        ("path", pa.string()),
        ("size", pa.int64()),
        ("mtime", pa.int64()),
        ("stamp", pa.int64()),
        ("problem", pa.string()),
    ]
)
BATCH_FILES = 131_072  # sorted in memory at once
PIECE_FILES = 2048  # a sorted batch is kept on disk in pieces of this many
ORDER = [("group", "ascending"), ("file", "ascending")]
_PART = re.compile(r" *(?P<number>[0-9]{1,6}) */ *(?P<of>[0-9]{1,6}) *")
_NUMBERED_NAME = re.compile(r"(?s)(?P<prefix>.*?)(?P<digits>[0-9]{1,18})[^0-9/]*")


class Part(NamedTuple):
    """The share of the input that `--shard I/N` selects."""

    number: int
    of: int

    @classmethod
    def parse(cls, given: str | tuple[int, int]) -> "Part":
        text = given if isinstance(given, str) else "/".join(map(str, given))
        match = _PART.fullmatch(text)
        if not match or int(match["number"]) >= int(match["of"]):
            raise InputError(f"--shard is {text!r}. Give I/N, where I counts from 0 to N - 1, as in 0/8 to 7/8.")
        return cls(int(match["number"]), int(match["of"]))

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    def selects(self, paths: pa.ChunkedArray) -> np.ndarray:
        """Whether each path is in this part. It depends on the path under the source alone."""
        stems = metadata.stems(paths).cast(pa.binary()).to_pylist()  # so a picture stays with its sidecars
        hashes = np.fromiter(map(xxhash.xxh32_intdigest, stems), np.int64, len(stems))
        for row in np.flatnonzero(_is_archive(paths).to_numpy()):
            hashes[row] = _hash_of_archive(paths[row].as_py())
        return hashes % self.of == self.number


def _hash_of_archive(path: str) -> int:
    """Numbered archives get consecutive values. They are too few for a plain hash to spread them evenly."""
    name = re.sub(formats.ARCHIVE_NAME, "", path)
    numbered = _NUMBERED_NAME.fullmatch(re.sub(r"-of-[0-9]+$", "", name))
    if not numbered:
        return xxhash.xxh32_intdigest(name.encode())
    return xxhash.xxh32_intdigest(numbered["prefix"].encode()) + int(numbered["digits"])


def _is_archive(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.match_substring_regex(paths, formats.ARCHIVE_NAME)


class Listing:
    """A list of files too long for memory: `add` the files, `flush` once, and iterate over it as often as needed.

    Each batch has the columns of SCHEMA, `file` (the full path), and `group`, which a picture shares with its
    sidecars. A group is never split between two batches.
    """

    def __init__(self, part: Part | None = None) -> None:
        self.sources: dict[str, None] = {}  # in the order of their first files
        self.wanted_system_paths: set[str] = set()  # full paths in system folders that `--images` names
        self._part = part
        self._rows: list[tuple] = []  # not yet on disk
        self._pieces = Spool()
        self._first_groups: list[str] = []  # of each piece

    def add(
        self, source: str, path: str, size: int = 0, mtime: int = 0, stamp: int = 0, problem: str | None = None
    ) -> None:
        """Of two files with the same full path, the first counts."""
        self._rows.append((source, path, size, mtime, stamp, problem))
        if len(self._rows) == BATCH_FILES:
            self.flush()

    def flush(self) -> None:
        """Sort the files that are still in memory, and move them to disk."""
        if not self._rows:
            return
        columns = list(zip(*self._rows, strict=True))
        files = pa.table(columns, SCHEMA)
        self._rows = []
        self.sources |= dict.fromkeys(files["source"].unique().to_pylist())
        if self._part:
            files = files.filter(self._part.selects(files["path"]))
        files = _with_groups(files).sort_by(ORDER)
        for start in range(0, len(files), PIECE_FILES):
            self._pieces.append(files[start : start + PIECE_FILES])
            self._first_groups.append(files["group"][start].as_py())

    def __iter__(self) -> Iterator[pa.Table]:
        for files in self._merged_batches():
            yield system_folders.mark(_without_repeats(files), self.wanted_system_paths)

    def _merged_batches(self) -> Iterator[pa.Table]:
        """Merge the sorted pieces. A group is complete once every unread piece starts with a later group."""
        unread = deque(sorted(range(len(self._pieces)), key=lambda number: self._first_groups[number]))
        loaded: list[pa.Table] = []
        loaded_files = 0
        merge_at = BATCH_FILES
        while unread:
            number = unread.popleft()
            piece = self._pieces[number]
            loaded.append(piece.append_column("piece", pa.repeat(number, len(piece))))
            loaded_files += len(piece)
            if unread and loaded_files < merge_at:
                continue

            files = pa.concat_tables(loaded).sort_by([*ORDER, ("piece", "ascending")])
            complete = len(files)
            if unread:
                next_group = self._first_groups[unread[0]]
                complete = pc.sum(pc.less(files["group"], next_group)).as_py()
            if complete:
                yield files[:complete].drop_columns("piece")
            loaded = [files[complete:]]
            loaded_files -= complete
            merge_at = loaded_files + max(BATCH_FILES, loaded_files // 2)  # so leftovers are not sorted too often


def _with_groups(files: pa.Table) -> pa.Table:
    full_paths = catalog.full_paths(files)
    groups = pc.if_else(_is_archive(files["path"]), full_paths, metadata.stems(full_paths))
    return files.append_column("file", full_paths).append_column("group", groups)


def starts(values: pa.ChunkedArray) -> np.ndarray:
    """Whether each value starts a run of equal values."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = pc.not_equal(values[1:], values[:-1]).to_numpy()
    return is_start


def _without_repeats(files: pa.Table) -> pa.Table:
    is_first = starts(files["file"])
    return files if is_first.all() else files.filter(is_first)
