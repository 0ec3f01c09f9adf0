"""The store's Parquet files: written atomically with page checksums, which every read checks."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import DamagedStore, damaged
from stores.files import atomic_path

ROW_GROUP = 32_768  # also the most rows that one damaged page can cost


def write(path: Path, table: pa.Table) -> None:
    with atomic_path(path) as temporary, pa.OSFile(os.fsencode(temporary), "w") as file:
        pq.write_table(table, file, row_group_size=ROW_GROUP, write_page_checksum=True, write_statistics=False)


@contextmanager
def _opened(path: Path, data: bytes | None = None) -> Iterator[pq.ParquetFile]:
    """The file, or `data` in its place."""
    try:
        with pa.OSFile(os.fsencode(path)) if data is None else pa.BufferReader(data) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the machine's fault, not the file's
            raise
        raise damaged(path, str(error).strip().partition("\n")[0]) from None


def read(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with _opened(path) as file:
        table = file.read(columns, use_threads=file.metadata.num_rows > ROW_GROUP)
        if len(table) != file.metadata.num_rows or (columns and len(columns) != table.num_columns):
            raise damaged(path, "rows or columns are missing")
        return table


def parts(path: Path, rows: int) -> Iterator[pa.Table]:
    """The file, `rows` at a time."""
    with _opened(path) as file:
        count = 0
        for batch in file.iter_batches(rows):
            count += len(batch)
            yield pa.table(batch)
        if count != file.metadata.num_rows:
            raise damaged(path, "rows are missing")


def salvage(path: Path) -> list[pa.Table]:
    """The row groups that can still be read."""
    for data in _mended(path.read_bytes()):
        groups, count = [], 0
        with suppress(DamagedStore), _opened(path, data) as file:
            count = file.num_row_groups
        for group in range(count):
            with suppress(DamagedStore), _opened(path, data) as file:
                groups.append(file.read_row_group(group))
        if groups:
            return groups
    return []


def _mended(data: bytes) -> Iterator[bytes]:
    """A file as it is, then with its last eight bytes made again: the footer's length, and Parquet's mark."""
    yield data
    if (schema := data.rfind(b"\x18\x06schema")) > 0:  # the first name in a footer, a few bytes from its start
        for start in range(schema, max(schema - 12, 0), -1):
            if data[start] == 0x15:  # the footer's first field
                yield data + struct.pack("<I", len(data) - start) + b"PAR1"


def row_count(path: Path) -> int:
    with _opened(path) as file:
        return file.metadata.num_rows
