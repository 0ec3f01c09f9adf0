"""The store's Parquet files: written atomically with page checksums, which every read checks."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import DamagedStore, damaged
from stores.files import atomic_path, gone_as_missing

ROW_GROUP = 32_768  # also the most rows that one damaged page can cost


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
    """The file, or `data` in its place."""
    try:
        with gone_as_missing(), pa.OSFile(os.fsencode(path)) if data is None else pa.BufferReader(data) as file:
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


def take(path: Path, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
    """These rows, in this order. Only their row groups are read."""
    with _opened(path) as file:
        sizes = np.array([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
        groups = np.searchsorted(sizes.cumsum(), rows, "right")
        is_read = np.isin(np.arange(len(sizes)), groups)
        table = file.read_row_groups(np.flatnonzero(is_read).tolist(), columns, use_threads=False)
        if len(table) != sizes[is_read].sum() or len(columns) != table.num_columns or groups.max() >= len(sizes):
            raise damaged(path, "rows or columns are missing")
        skipped = np.where(is_read, 0, sizes).cumsum()
        return table.take(rows - skipped[groups])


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


def schema(path: Path) -> pa.Schema:
    with _opened(path) as file:
        return file.schema_arrow


def may_have_rows(path: Path) -> bool:
    with suppress(DamagedStore):
        return row_count(path) > 0
    return True


def row_count(path: Path) -> int:
    with _opened(path) as file:
        return file.metadata.num_rows
