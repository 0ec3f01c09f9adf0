"""The memory that worker processes share with the process that feeds the device. Only the pages in use cost any."""

import mmap
import os
import sys
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pipeline.decoding.proof import STRIP_WIDTH
from pipeline.specs import Spec

BATCH = 256
JPEG_BYTES = 64 << 20
SLOTS = 6  # shards on their way from the networks to the disk
Slot = dict[str, list[np.ndarray]]  # by set: a shard's rows, and for 8-bit maps their scales


@dataclass(frozen=True)
class Setup:
    """What the loaded engine asks of the worker processes."""

    specs: dict[str, Spec]
    shard_rows: int
    dali: bool  # whether plain JPEGs go to DALI
    dali_progressive: bool  # whether the progressive ones among them do

    def gives_dali(self, progressive: bool) -> bool:
        return self.dali_progressive if progressive else self.dali

    @property
    def sides(self) -> list[int]:
        return sorted({spec.side for spec in self.specs.values()})


def memory_file() -> int:
    """A nameless file. It is not in /dev/shm, of which a container often has only 64 MB."""
    if sys.platform == "linux":
        return os.memfd_create("pool5")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Inputs:
    """One worker process's own: a batch of JPEGs, their strips for the proof, and the pictures that it decoded."""

    def __init__(self, descriptor: int, setup: Setup) -> None:
        pictures = {side: np.dtype((np.uint8, (setup.shard_rows, side, side, 3))) for side in setup.sides}
        batch = {"jpegs": np.dtype((np.uint8, JPEG_BYTES)), "strips": np.dtype((np.uint8, (BATCH, STRIP_WIDTH, 3)))}
        arrays = _map(descriptor, batch | pictures)
        self.jpegs, self.strips = arrays["jpegs"], arrays["strips"]
        self.pictures = {side: arrays[side] for side in setup.sides}


def feature_slots(descriptor: int, setup: Setup) -> list[Slot]:
    """Where features come back. All worker processes take turns at these, as they are large and slow to pin."""
    kinds: dict[Hashable, np.dtype] = {}
    for slot in range(SLOTS):
        for name, spec in setup.specs.items():
            kinds[slot, name, "rows"] = np.dtype((spec.dtype, (setup.shard_rows, *spec.shape)))
            if spec.dtype == "uint8":
                kinds[slot, name, "scales"] = np.dtype((np.float32, (setup.shard_rows,)))
    slots: list[Slot] = [{name: [] for name in setup.specs} for _ in range(SLOTS)]
    for (slot, name, _), array in _map(descriptor, kinds).items():
        slots[slot][name].append(array)
    return slots


def _map(descriptor: int, kinds: dict) -> dict:
    """Each array begins a page, as direct I/O needs. The first page is left for the note of `execution.guard`."""
    sizes = [-(-kind.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE for kind in kinds.values()]
    *starts, total = accumulate(sizes, initial=mmap.PAGESIZE)
    os.ftruncate(descriptor, total)
    memory = mmap.mmap(descriptor, total)
    return {key: np.frombuffer(memory, kinds[key], 1, start)[0] for key, start in zip(kinds, starts, strict=True)}
