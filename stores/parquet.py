"""Writes the store's Parquet files atomically and with page checksums, and checks those on every read."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import DamagedStore, damaged
from stores.files import atomic_path, stale_as_missing

ROW_GROUP = 32_768  # also the most rows that one damaged page can cost
_FILE_END = b"PAR1"
_SCHEMA_NAME = b"\x18\x06schema"  # the first name in a footer, in Thrift's encoding
_FOOTER_START = 0x15  # the first byte of a footer, which is a few bytes before that name


def write(path: Path, table: pa.Table, row_group: int | None = None) -> None:
    with atomic_path(path) as temporary, pa.OSFile(os.fsencode(temporary), "w") as file:
        pq.write_table(table, file, row_group or ROW_GROUP, write_page_checksum=True, write_statistics=False)


def write_parts(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Write tables as they come, and count their rows."""
    rows = 0
    with (
        atomic_path(path) as temporary,
        pa.OSFile(os.fsencode(temporary), "w") as file,
        pq.ParquetWriter(file, schema, write_page_checksum=True) as writer,
    ):
        for table in tables:
            writer.write_table(table, ROW_GROUP)
            rows += len(table)
    return rows


@contextmanager
def _opened(path: Path, data: bytes | None = None) -> Iterator[pq.ParquetFile]:
    """Open the file, or `data` in its place. A failure to read it inside the block is raised as DamagedStore."""
    try:
        with stale_as_missing(), pa.OSFile(os.fsencode(path)) if data is None else pa.BufferReader(data) as file:
            # Pre-buffering hands every read to another thread, which costs more than reading a small shard.
            yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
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


def take(path: Path, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
    """These rows, in this order. Only their row groups are read."""
    with _opened(path) as file:
        metadata = file.metadata
        sizes = np.array([metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)])
        group_of_row = sizes.cumsum().searchsorted(rows, "right")
        groups = sorted(set(group_of_row.tolist()))
        if groups[-1] >= len(sizes):
            raise damaged(path, "rows or columns are missing")
        table = file.read_row_groups(groups, columns, use_threads=False)
        if len(table) != sizes[groups].sum() or len(columns) != table.num_columns:
            raise damaged(path, "rows or columns are missing")
    skipped_sizes = sizes.copy()
    skipped_sizes[groups] = 0
    return table.take(rows - skipped_sizes.cumsum()[group_of_row])


def parts(path: Path, rows: int, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """The file, `rows` at a time."""
    with _opened(path) as file:
        count = 0
        for batch in file.iter_batches(rows, columns=columns):
            count += len(batch)
            yield pa.table(batch)
        if count != file.metadata.num_rows:
            raise damaged(path, "rows are missing")


def salvage(path: Path) -> list[pa.Table]:
    """The row groups that can still be read."""
    for data in _with_mended_ends(path.read_bytes()):
        if groups := _readable_groups(path, data):
            return groups
    return []


def _readable_groups(path: Path, data: bytes) -> list[pa.Table]:
    count = 0
    with suppress(DamagedStore), _opened(path, data) as file:
        count = file.num_row_groups
    groups = []
    for number in range(count):
        with suppress(DamagedStore), _opened(path, data) as file:
            groups.append(file.read_row_group(number))
    return groups


def _with_mended_ends(data: bytes) -> Iterator[bytes]:
    """Yield a file as it is, and then with each guess at its last eight bytes, which give the footer's length."""
    yield data
    name_at = data.rfind(_SCHEMA_NAME)
    for start in range(name_at, max(name_at - 12, 0), -1):
        if data[start] == _FOOTER_START:
            yield data + struct.pack("<I", len(data) - start) + _FILE_END


def schema(path: Path) -> pa.Schema:
    with _opened(path) as file:
        return file.schema_arrow


def may_have_rows(path: Path) -> bool:
    """False only for a readable file with no rows."""
    with suppress(DamagedStore):
        return row_count(path) > 0
    return True


def row_count(path: Path) -> int:
    with _opened(path) as file:
        return file.metadata.num_rows
