"""Cutting JPEGs into batches for DALI, and laying a batch out in shared memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.decoding.jpeg import Jpeg
from pipeline.decoding.proof import Prepared
from pipeline.decoding.shared import BATCH, JPEG_BYTES

BATCH_DECODED_BYTES = 768 << 20  # which bounds DALI's memory
RESIZE_COPIES = 7  # of a picture resized across: three of 8 bits, and one of 32

ENTRY = np.dtype(
    [
        ("row", np.int64),  # the picture's place in its shard
        ("start", np.int64),  # where its file lies in shared memory
        ("end", np.int64),
        ("width", np.int32),
        ("height", np.int32),
        ("orientation", np.int32),
    ]
)


class Candidate(NamedTuple):
    """A JPEG on its way to DALI."""

    row: int
    jpeg: Jpeg
    file: Prepared


def batches(candidates: Sequence[Candidate], sides: Sequence[int]) -> Iterator[list[Candidate]]:
    """Runs that fit the shared memory and DALI's."""
    batch: list[Candidate] = []
    file_bytes = decoded_bytes = 0
    resized_width = RESIZE_COPIES * sum(sides)
    for candidate in candidates:
        size = sum(map(len, candidate.file.pieces))
        decoded = 3 * candidate.file.height * (candidate.jpeg.width + resized_width)
        is_full = len(batch) == BATCH or file_bytes + size > JPEG_BYTES
        if batch and (is_full or decoded_bytes + decoded > BATCH_DECODED_BYTES):
            yield batch
            batch, file_bytes, decoded_bytes = [], 0, 0
        batch.append(candidate)
        file_bytes += size
        decoded_bytes += decoded
    if batch:
        yield batch


def pack(batch: Sequence[Candidate], memory: np.ndarray) -> np.ndarray:
    """Lay the files end to end, and describe them as an array of ENTRY."""
    target, end, entries = memory.data, 0, []
    for row, jpeg, file in batch:
        start = end
        for piece in file.pieces:
            target[end : end + len(piece)] = piece
            end += len(piece)
        entries.append((row, start, end, jpeg.width, jpeg.height, jpeg.orientation))
    return np.array(entries, ENTRY)
