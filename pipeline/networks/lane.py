"""A worker process's way to the device."""

import os
import queue
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.decoding.shard import Shard
from pipeline.decoding.shared import Inputs, Setup, feature_slots, memory_file
from pipeline.items import refusing
from pipeline.networks.runner import Runner, out_of_memory_in_words
from pipeline.networks.streams import Pinned, Stream, upload

if TYPE_CHECKING:
    from pipeline.decoding.decoder import Decoder


class Lanes:
    """What all lanes share: the decoder, the networks, and the slots that features come back in."""

    def __init__(
        self, device: torch.device, setup: Setup, memory: int, decoder: "Decoder | None", networks: Runner | None
    ) -> None:
        self.device, self.setup, self.decoder, self.networks = device, setup, decoder, networks
        self.copies = Stream(device, urgent=True)  # to and from the host, beside the networks
        self.slots = feature_slots(memory, setup)
        self._pinned: dict[int, Pinned] = {}
        self._free: queue.LifoQueue[int] = queue.LifoQueue()  # so that a slot is touched only when it is needed
        for slot in range(len(self.slots)):
            self._free.put(slot)
        self.give_back = self._free.put

    def take_slot(self) -> int:
        slot = self._free.get()
        if slot not in self._pinned:
            self._pinned[slot] = Pinned(list(chain(*self.slots[slot].values())), self.device)
        return slot

    def close(self) -> None:
        while self._pinned:
            self._pinned.popitem()[1].close()


class Lane:
    """Holds one shard's pictures on the device, from their decoding until the networks have seen them."""

    def __init__(self, lanes: Lanes, memory: int) -> None:
        self.inputs = Inputs(memory, lanes.setup)
        self._lanes, self._device = lanes, lanes.device
        self._slot: int | None = None
        with out_of_memory_in_words():
            self.pictures = {  # by side: uint8 (rows, side, side, 3)
                side: torch.empty(array.shape, dtype=torch.uint8, device=self._device)
                for side, array in self.inputs.pictures.items()
            }

    def decode(self, entries: np.ndarray) -> np.ndarray:
        """Decode the JPEGs in shared memory. Returns whether each was decoded, and leaves its strip there."""
        assert self._lanes.decoder is not None
        with out_of_memory_in_words():
            return self._lanes.decoder(self.inputs.jpegs, entries, self.pictures, self.inputs.strips)

    def compute(
        self,
        decoded_here: np.ndarray,
        rows: dict[str, np.ndarray],
        advance: Callable[[float], None] = lambda share: None,
    ) -> int:
        """Add the pictures that the worker process decoded, and compute each set's rows. Returns their slot."""
        assert self._lanes.networks is not None
        with out_of_memory_in_words(), self._lanes.copies.current():
            self._slot = self._lanes.take_slot()
            for side, pictures in self.pictures.items() if len(decoded_here) else ():
                theirs = torch.from_numpy(self.inputs.pictures[side][: len(decoded_here)])
                pictures.index_copy_(0, upload(decoded_here, self._device), theirs.to(self._device, non_blocking=True))
            self._lanes.networks(self.pictures, rows, self._lanes.slots[self._slot], advance)
        return self._slot

    def release(self) -> None:
        """The features are written, or will never be."""
        if self._slot is not None:
            self._lanes.give_back(self._slot)
            self._slot = None

    def new_shard(self) -> Shard:
        """For decoding in this very process."""
        return Shard(self, self._lanes.setup, self.inputs, self._lanes.slots, refusing)


@contextmanager
def lane_here(device: torch.device, setup: Setup, decoder: "Decoder | None", networks: Runner | None) -> Iterator[Lane]:
    """A lane with memory of its own, and no worker process."""
    with ExitStack() as stack:
        own, common = memory_file(), memory_file()
        for descriptor in (own, common):
            stack.callback(os.close, descriptor)
        yield Lane(stack.enter_context(closing(Lanes(device, setup, common, decoder, networks))), own)
