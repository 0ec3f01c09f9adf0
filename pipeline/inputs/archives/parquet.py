"""Reading the pictures in a Parquet file, a few rows at a time. A span counts rows."""

from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.inputs.archives import rows
from pipeline.inputs.archives.tables import RowGroup, Table
from pipeline.items import File, Item, Refusal

BUFFER_BYTES = 1 << 20
BATCH_BYTES = 4 << 20
BATCH_ROWS = 256
SPANS_IN_A_GROUP = 4  # at most, since a span that begins inside a row group must read the rows before it too


def members(file: File, stream: BinaryIO) -> Iterator[Item]:
    parquet = pq.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
    table = Table("Parquet", parquet.schema_arrow, partial(_row_groups, parquet))
    yield from rows.items(file, table)


def cut_points(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    """Yield a few row numbers in each row group, with the bytes since the one before."""
    parquet = pq.ParquetFile(stream)
    for number, group in enumerate(_row_groups(parquet)):
        span_bytes = parquet.metadata.row_group(number).total_byte_size // SPANS_IN_A_GROUP
        for spans in range(1, SPANS_IN_A_GROUP + 1):
            row = group.first_row + group.row_count * spans // SPANS_IN_A_GROUP
            if 0 < row < parquet.metadata.num_rows:
                yield row, span_bytes


def _row_groups(parquet: pq.ParquetFile) -> Iterator[RowGroup]:
    first_row = 0
    for number in range(parquet.num_row_groups):
        row_count = parquet.metadata.row_group(number).num_rows
        yield RowGroup(first_row, row_count, partial(_read_group, parquet, number))
        first_row += row_count
    if first_row != parquet.metadata.num_rows:
        raise Refusal("corrupt: its row groups do not add up to its rows")


def _read_group(parquet: pq.ParquetFile, number: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
    group = parquet.metadata.row_group(number)
    rows_that_fit = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
    batch_rows = max(1, min(BATCH_ROWS, rows_that_fit))
    rows_read = 0
    for batch in parquet.iter_batches(batch_rows, [number], columns, use_threads=False):
        batch.validate(full=True)
        rows_read += len(batch)
        yield batch
    if rows_read != group.num_rows:
        raise Refusal(f"corrupt: row group {number} has {rows_read:,} of its {group.num_rows:,} rows")
