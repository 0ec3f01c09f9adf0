"""The files that `--images` names. They are sorted on disk, and come back in batches, each file once."""

import re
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
BATCH_FILES = 131_072
PIECE_FILES = 2048  # of a sorted batch, on disk
ORDER = [("group", "ascending"), ("file", "ascending")]
_NUMBERED = re.compile(r"(?s)(.*?)([0-9]{0,18})([^0-9/]*)")


class Part(NamedTuple):
    """`--shard I/N`."""

    number: int
    of: int

    @classmethod
    def parse(cls, given: str | tuple[int, int]) -> "Part":
        text = given if isinstance(given, str) else "/".join(map(str, given))
        if not (match := re.fullmatch(r" *([0-9]{1,6}) */ *([0-9]{1,6}) *", text)) or int(match[1]) >= int(match[2]):
            raise InputError(f"--shard is {text!r}. Give I/N, where I counts from 0 to N - 1, as in 0/8 to 7/8.")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    def takes(self, paths: pa.ChunkedArray) -> np.ndarray:
        """It depends on the path under the source alone. Numbered archives are dealt out in turn, being few."""
        stems = metadata.stems(paths).cast(pa.binary()).to_pylist()
        numbers = np.fromiter(map(xxhash.xxh32_intdigest, stems), np.int64, len(stems))
        for row in np.flatnonzero(_is_archive(paths).to_numpy()):
            name = re.sub(formats.ARCHIVE_NAME, "", paths[row].as_py())
            start, digits, _ = _NUMBERED.fullmatch(re.sub(r"-of-[0-9]+$", "", name)).groups()  # type: ignore[union-attr]
            numbers[row] = xxhash.xxh32_intdigest(name.encode() if not digits else start.encode()) + int(digits or 0)
        return numbers % self.of == self.number


def _is_archive(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.match_substring_regex(paths, formats.ARCHIVE_NAME)


class Listing:
    """Beside SCHEMA, each batch has `file`, the full path, and `group`, which a picture shares with its sidecars.

    A group is never cut between two batches.
    """

    def __init__(self, part: Part | None = None) -> None:
        self.sources: dict[str, None] = {}  # in the order of their first files
        self.asked_for: set[str] = set()  # full paths in system folders that `--images` spelled out
        self._part = part
        self._rows: list[tuple] = []
        self._pieces = Spool()
        self._first_groups: list[str] = []  # of each piece

    def add(self, row: tuple) -> None:
        """Of two rows with the same full path, the first counts."""
        self._rows.append(row)
        if len(self._rows) == BATCH_FILES:
            self.finish()

    def finish(self) -> "Listing":
        if self._rows:
            files = pa.table([*zip(*self._rows, strict=True)], SCHEMA)
            self._rows = []
            self.sources |= dict.fromkeys(files["source"].unique().to_pylist())
            if self._part:
                files = files.filter(self._part.takes(files["path"]))
            files = _with_groups(files).sort_by(ORDER)
            for start in range(0, len(files), PIECE_FILES):
                self._pieces.append(files[start : start + PIECE_FILES])
                self._first_groups.append(files["group"][start].as_py())
        return self

    def __iter__(self) -> Iterator[pa.Table]:
        """Merges the sorted batches. A group is whole once every unread piece starts with a later one."""
        order = sorted(range(len(self._pieces)), key=self._first_groups.__getitem__)
        waiting: list[pa.Table] = []
        enough = BATCH_FILES
        count = 0
        for number, following in zip(order, [*order[1:], None], strict=False):
            piece = self._pieces[number]
            waiting.append(piece.append_column("piece", pa.repeat(number, len(piece))))
            count += len(piece)
            if count >= enough or following is None:
                files = pa.concat_tables(waiting).sort_by([*ORDER, ("piece", "ascending")])
                whole = count if following is None else pc.sum(pc.less(files["group"], self._first_groups[following]))
                whole = int(whole)
                if whole:
                    yield system_folders.mark(_each_once(files[:whole].drop_columns("piece")), self.asked_for)
                waiting, count = [files[whole:]], count - whole
                enough = count + max(BATCH_FILES, count // 2)


def _with_groups(files: pa.Table) -> pa.Table:
    full_paths = catalog.full_paths(files)
    groups = pc.if_else(_is_archive(files["path"]), full_paths, metadata.stems(full_paths))
    return files.append_column("file", full_paths).append_column("group", groups)


def starts(values: pa.ChunkedArray) -> np.ndarray:
    """Which values differ from the one before."""
    return np.append(True, pc.not_equal(values[1:], values[:-1]).to_numpy().astype(bool))[: len(values)]


def _each_once(files: pa.Table) -> pa.Table:
    is_first = starts(files["file"])
    return files if is_first.all() else files.filter(is_first)
