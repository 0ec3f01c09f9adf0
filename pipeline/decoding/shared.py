"""The layout of the memory that worker processes share with the feeding process. Unused pages cost nothing."""

import math
import mmap
import os
import sys
import tempfile
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from pipeline.decoding.proof import STRIP_WIDTH
from pipeline.specs import Spec

BATCH = 256  # the most JPEGs in a batch for DALI
JPEG_BYTES = 64 << 20  # the most bytes in their files
SLOTS = 6  # shards on their way from the networks to the disk
Slot = dict[str, list[np.ndarray]]  # by set: a shard's rows, and for 8-bit maps their scales


@dataclass(frozen=True)
class Setup:
    """What a worker process must know of the loaded engine: its feature sets, shard size and decoders."""

    specs: dict[str, Spec]
    shard_rows: int
    dali: bool  # whether plain JPEGs go to DALI
    dali_progressive: bool  # whether the progressive ones among them do

    def gives_dali(self, progressive: bool) -> bool:
        """Whether a plain JPEG of this kind goes to DALI."""
        return self.dali_progressive if progressive else self.dali

    @property
    def sides(self) -> list[int]:
        """The sizes of the squares that the networks take."""
        return sorted({spec.side for spec in self.specs.values()})


def memory_file() -> int:
    """The descriptor of a new file with no name. It is not in /dev/shm, of which a container often has only 64 MB."""
    if sys.platform == "linux":
        return os.memfd_create("pool5")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Inputs:
    """One worker process's shared arrays: a batch of JPEGs, their strips for the proof, and the pictures it decoded."""

    def __init__(self, descriptor: int, setup: Setup) -> None:
        jpegs = _array_type(np.uint8, JPEG_BYTES)
        strips = _array_type(np.uint8, BATCH, STRIP_WIDTH, 3)
        pictures = [_array_type(np.uint8, setup.shard_rows, side, side, 3) for side in setup.sides]
        self.jpegs, self.strips, *picture_arrays = _map_arrays(descriptor, [jpegs, strips, *pictures])
        self.pictures = dict(zip(setup.sides, picture_arrays, strict=True))


def feature_slots(descriptor: int, setup: Setup) -> list[Slot]:
    """The arrays in which features come back. All worker processes share them, as they are large and slow to pin."""
    slots: list[Slot] = [{name: [] for name in setup.specs} for _ in range(SLOTS)]
    array_types = []
    owners = []  # for each array, the list in a slot that it belongs to
    for slot in slots:
        for name, spec in setup.specs.items():
            array_types.append(_array_type(spec.dtype, setup.shard_rows, *spec.shape))
            owners.append(slot[name])
            if spec.dtype == "uint8":
                array_types.append(_array_type(np.float32, setup.shard_rows))  # the scales
                owners.append(slot[name])
    for owner, array in zip(owners, _map_arrays(descriptor, array_types), strict=True):
        owner.append(array)
    return slots


def _array_type(element: DTypeLike, *shape: int) -> np.dtype:
    return np.dtype((element, shape))


def _map_arrays(descriptor: int, array_types: list[np.dtype]) -> list[np.ndarray]:
    """Size the file for these arrays, and map them. Each begins a page, as direct I/O needs."""
    starts = []
    size = mmap.PAGESIZE  # the first page is left for the note of `execution.guard`
    for array_type in array_types:
        starts.append(size)
        size += math.ceil(array_type.itemsize / mmap.PAGESIZE) * mmap.PAGESIZE
    os.ftruncate(descriptor, size)
    memory = mmap.mmap(descriptor, size)
    return [
        np.frombuffer(memory, array_type, count=1, offset=start)[0]
        for array_type, start in zip(array_types, starts, strict=True)
    ]
