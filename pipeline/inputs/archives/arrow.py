"""Reading the pictures in an Arrow IPC file or stream, a batch at a time."""

import os
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import pyarrow as pa

from pipeline.inputs.archives import rows
from pipeline.inputs.archives.damage import CUT_OFF
from pipeline.inputs.archives.tables import RowGroup, Table
from pipeline.items import File, Item, Refusal

FILE_SIGNATURE = b"ARROW1\0\0"  # a stream follows, and then an index
STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


def members(file: File, stream: BinaryIO) -> Iterator[Item]:
    table = Table("Arrow", _open_reader(stream).schema, partial(_row_groups, stream))
    yield from rows.items(file, table)


def _row_groups(stream: BinaryIO) -> Iterator[RowGroup]:
    first_row = 0
    for batch in _batches(stream):
        batch.validate(full=True)  # Arrow would follow damaged offsets out of the batch
        yield RowGroup(first_row, len(batch), partial(_select, batch))
        first_row += len(batch)


def _select(batch: pa.RecordBatch, columns: list[str]) -> Iterator[pa.RecordBatch]:
    yield batch.select(columns)


def _open_reader(stream: BinaryIO) -> pa.RecordBatchReader | pa.RecordBatchFileReader:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    stream.seek(0)
    if stream.read(len(FILE_SIGNATURE)) != FILE_SIGNATURE:
        stream.seek(0)
        return pa.ipc.open_stream(stream, options=options)
    try:
        return pa.ipc.open_file(stream, options=options)
    except pa.ArrowInvalid:  # without the index, its whole batches can still be read as a stream
        stream.seek(len(FILE_SIGNATURE))
        return pa.ipc.open_stream(stream, options=options)


def _batches(stream: BinaryIO) -> Iterator[pa.RecordBatch]:
    reader = _open_reader(stream)
    if isinstance(reader, pa.RecordBatchFileReader):
        for number in range(reader.num_record_batches):
            yield reader.get_batch(number)
    else:
        yield from reader
        _check_stream_end(stream)


def _check_stream_end(stream: BinaryIO) -> None:
    """Arrow stops with no error at the file's end and at zeros, as well as at the stream's end marker."""
    stream.seek(-len(STREAM_END), os.SEEK_CUR)
    if stream.read(len(STREAM_END)) != STREAM_END:
        raise Refusal(CUT_OFF)
    if stream.read(1):
        raise Refusal("corrupt: more follows the end of its Arrow stream")
