"""A copy of the columns that a lookup needs from a part, in small blocks: one row from Parquet costs a millisecond.

The file holds the offset of each block, and then the blocks. A block is a JSON list of the number of its first row and
the values of each column. It is compressed by zlib, which also gives it a checksum.
"""

import json
import os
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from stores.files import atomic_path
from stores.index import FOLDER

COLUMNS = ["path", "content_hash", "status", "reason", "earlier"]
BLOCK_ROWS = 32
OFFSET = struct.Struct("<Q")
TWO_OFFSETS = struct.Struct("<QQ")  # where a block starts, and where the next one does
SUFFIX = ".rows"


def folder_of(root: Path) -> Path:
    return root / FOLDER / "catalog" / "rows"


def path_of(root: Path, part: str) -> Path:
    return folder_of(root) / f"{part}{SUFFIX}"


def write(path: Path, rows: pa.Table) -> None:
    values = [rows[name].to_pylist() for name in COLUMNS]
    blocks = []
    for start in range(0, len(rows), BLOCK_ROWS):
        columns = [column[start : start + BLOCK_ROWS] for column in values]
        blocks.append(zlib.compress(json.dumps([start, *columns]).encode(), level=1))
    offsets = accumulate(map(len, blocks), initial=OFFSET.size * (len(blocks) + 1))
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join([*map(OFFSET.pack, offsets), *blocks]))


def read(path: Path, rows: Sequence[int]) -> list[tuple] | None:
    """These rows, or None if the file is missing or damaged. The caller then reads the part itself."""
    with suppress(OSError, zlib.error, struct.error, OverflowError), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        blocks = {}
        for number in {row // BLOCK_ROWS for row in rows}:
            start, stop = TWO_OFFSETS.unpack(os.pread(file.fileno(), TWO_OFFSETS.size, number * OFFSET.size))
            length = max(0, min(stop, size) - start)  # damaged offsets can be anything
            first_row, *columns = json.loads(zlib.decompress(os.pread(file.fileno(), length, start)))
            if first_row != number * BLOCK_ROWS:
                return None
            blocks[number] = columns
        return [tuple(column[row % BLOCK_ROWS] for column in blocks[row // BLOCK_ROWS]) for row in rows]
    return None
