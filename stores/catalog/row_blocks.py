"""A copy of what a lookup needs from a part, in small blocks. One row of a Parquet file costs a millisecond.

The file holds the offset of each block, and then the blocks: JSON, compressed by zlib, which checks them too.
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
SUFFIX = ".rows"


def folder_of(root: Path) -> Path:
    return root / FOLDER / "catalog" / "rows"


def path_of(root: Path, part: str) -> Path:
    return folder_of(root) / f"{part}{SUFFIX}"


def write(path: Path, rows: pa.Table) -> None:
    values = [rows[name].to_pylist() for name in COLUMNS]
    blocks = [
        zlib.compress(json.dumps([start, *(column[start : start + BLOCK_ROWS] for column in values)]).encode(), 1)
        for start in range(0, len(rows), BLOCK_ROWS)
    ]
    offsets = accumulate(map(len, blocks), initial=OFFSET.size * (len(blocks) + 1))
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join([*map(OFFSET.pack, offsets), *blocks]))


def read(path: Path, rows: Sequence[int]) -> list[tuple] | None:
    """These rows, or None if the file is missing or damaged. The part itself then has them."""
    with suppress(OSError, zlib.error, struct.error, OverflowError), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        blocks = {}
        for number in {row // BLOCK_ROWS for row in rows}:
            start, stop = struct.unpack("<QQ", os.pread(file.fileno(), 2 * OFFSET.size, number * OFFSET.size))
            data = os.pread(file.fileno(), max(0, min(stop, size) - start), start)
            first_row, *blocks[number] = json.loads(zlib.decompress(data))
            if first_row != number * BLOCK_ROWS:
                return None
        return [tuple(column[row % BLOCK_ROWS] for column in blocks[row // BLOCK_ROWS]) for row in rows]
    return None
