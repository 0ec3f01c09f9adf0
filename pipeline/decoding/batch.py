"""Grouping JPEGs into batches for DALI, and copying a batch into shared memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.decoding.jpeg import Jpeg
from pipeline.decoding.proof import PreparedJpeg
from pipeline.decoding.shared import BATCH, JPEG_BYTES

BATCH_DECODED_BYTES = 768 << 20  # which bounds DALI's memory
CHANNELS = 3
RESIZE_COPIES = 7  # of a picture resized across: three of 8 bits, and one of 32

# What the feeding process needs to know of each JPEG in a batch.
ENTRY = np.dtype(
    [
        ("row", np.int64),  # the picture's row in its shard
        ("start", np.int64),  # where its file lies in shared memory
        ("end", np.int64),
        ("width", np.int32),
        ("height", np.int32),
        ("orientation", np.int32),
    ]
)


class DaliInput(NamedTuple):
    """A JPEG that is to be decoded by DALI."""

    row: int  # in its shard
    jpeg: Jpeg
    prepared: PreparedJpeg


def batches(inputs: Sequence[DaliInput], sides: Sequence[int]) -> Iterator[list[DaliInput]]:
    """Yield the inputs in order, in batches that fit both the shared memory and DALI's."""
    batch: list[DaliInput] = []
    batch_file_bytes = batch_decoded_bytes = 0
    resized_width = RESIZE_COPIES * sum(sides)
    for one in inputs:
        file_bytes = sum(map(len, one.prepared.pieces))
        decoded_bytes = CHANNELS * one.prepared.height * (one.jpeg.width + resized_width)
        fits = (
            len(batch) < BATCH
            and batch_file_bytes + file_bytes <= JPEG_BYTES
            and batch_decoded_bytes + decoded_bytes <= BATCH_DECODED_BYTES
        )
        if batch and not fits:
            yield batch
            batch = []
            batch_file_bytes = batch_decoded_bytes = 0
        batch.append(one)
        batch_file_bytes += file_bytes
        batch_decoded_bytes += decoded_bytes
    if batch:
        yield batch


def pack(batch: Sequence[DaliInput], memory: np.ndarray) -> np.ndarray:
    """Copy the files end to end into `memory`, and describe them as an array of ENTRY."""
    target = memory.data
    entries = []
    end = 0
    for row, jpeg, prepared in batch:
        start = end
        for piece in prepared.pieces:
            target[end : end + len(piece)] = piece
            end += len(piece)
        entries.append((row, start, end, jpeg.width, jpeg.height, jpeg.orientation))
    return np.array(entries, ENTRY)
