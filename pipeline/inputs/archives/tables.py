"""Parquet and Arrow files as runs of rows, read a few rows at a time."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.inputs.archives.member import CUT_OFF
from pipeline.items import Refusal

BATCH_BYTES = 4 << 20
BATCH_ROWS = 256
PIECES_OF_A_GROUP = 4  # a span that begins inside a Parquet row group must read the rows before it too
ARROW_FILE_START = b"ARROW1\0\0"  # a stream follows, and then an index
ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


class Part(NamedTuple):
    """A Parquet row group or an Arrow batch."""

    first_row: int
    rows: int
    read: Callable[[list[str]], Iterator[pa.RecordBatch]]  # takes the names of columns


class Table(NamedTuple):
    """An open file."""

    format: str
    schema: pa.Schema
    parts: Callable[[], Iterator[Part]]  # from the start, at each call


def open_parquet(stream: BinaryIO) -> Table:
    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)

    def parts() -> Iterator[Part]:
        for number, (first_row, group) in enumerate(_row_groups(file)):
            yield Part(first_row, group.num_rows, partial(_read_group, file, number))

    return Table("Parquet", file.schema_arrow, parts)


def parquet_places(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    file = pq.ParquetFile(stream)
    for first_row, group in _row_groups(file):
        for piece in range(1, PIECES_OF_A_GROUP + 1):
            if 0 < (place := first_row + group.num_rows * piece // PIECES_OF_A_GROUP) < file.metadata.num_rows:
                yield place, group.total_byte_size // PIECES_OF_A_GROUP


def _row_groups(file: pq.ParquetFile) -> Iterator[tuple[int, pq.RowGroupMetaData]]:
    """Each group, after the number of its first row."""
    first_row = 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        yield first_row, group
        first_row += group.num_rows
    if first_row != file.metadata.num_rows:
        raise Refusal("corrupt: its row groups do not add up to its rows")


def _read_group(file: pq.ParquetFile, number: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
    group = file.metadata.row_group(number)
    fitting = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
    rows = 0
    for batch in file.iter_batches(max(1, min(BATCH_ROWS, fitting)), [number], columns, use_threads=False):
        batch.validate(full=True)
        rows += len(batch)
        yield batch
    if rows != group.num_rows:
        raise Refusal(f"corrupt: row group {number} has {rows:,} of its {group.num_rows:,} rows")


def open_arrow(stream: BinaryIO) -> Table:
    schema = _arrow_reader(stream).schema

    def parts() -> Iterator[Part]:
        first_row = 0
        for batch in _arrow_batches(stream):
            batch.validate(full=True)  # Arrow would follow damaged offsets out of the batch
            yield Part(first_row, len(batch), partial(_select, batch))
            first_row += len(batch)

    return Table("Arrow", schema, parts)


def _select(batch: pa.RecordBatch, columns: list[str]) -> Iterator[pa.RecordBatch]:
    yield batch.select(columns)


def _arrow_reader(stream: BinaryIO) -> pa.RecordBatchReader | pa.RecordBatchFileReader:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    stream.seek(0)
    if stream.read(len(ARROW_FILE_START)) != ARROW_FILE_START:
        stream.seek(0)
        return pa.ipc.open_stream(stream, options=options)
    try:
        return pa.ipc.open_file(stream, options=options)
    except pa.ArrowInvalid:  # without the index, its whole batches can still be had
        stream.seek(len(ARROW_FILE_START))
        return pa.ipc.open_stream(stream, options=options)


def _arrow_batches(stream: BinaryIO) -> Iterator[pa.RecordBatch]:
    reader = _arrow_reader(stream)
    if isinstance(reader, pa.RecordBatchFileReader):
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    yield from reader
    # Arrow also stops without a word at the file's end, and at zeros.
    stream.seek(-len(ARROW_STREAM_END), os.SEEK_CUR)
    if stream.read(len(ARROW_STREAM_END)) != ARROW_STREAM_END:
        raise Refusal(CUT_OFF)
    if stream.read(1):
        raise Refusal("corrupt: more follows the end of its Arrow stream")
