"""Decodes and computes a worker process's shard on the device, and returns its features through shared memory."""

import os
import queue
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.decoding.shard import Shard
from pipeline.decoding.shared import Inputs, Setup, feature_slots, memory_file
from pipeline.items import refusing
from pipeline.networks.runner import Runner, explaining_out_of_memory
from pipeline.networks.streams import Pinned, Stream, upload

if TYPE_CHECKING:
    from pipeline.decoding.decoder import Decoder


class DeviceResources:
    """Holds what all shards share: the decoder, the networks, and the slots of memory that features are returned in."""

    def __init__(
        self, device: torch.device, setup: Setup, memory: int, decoder: "Decoder | None", networks: Runner | None
    ) -> None:
        self.device = device
        self.setup = setup
        self.decoder = decoder
        self.networks = networks
        self.copy_stream = Stream(device, urgent=True)  # to and from the host, beside the networks
        self.slots = feature_slots(memory, setup)
        self._pinned: dict[int, Pinned] = {}
        self._free: queue.LifoQueue[int] = queue.LifoQueue()  # so that a slot is touched only when it is needed
        for slot in range(len(self.slots)):
            self._free.put(slot)

    def take_slot(self) -> int:
        """Wait for a free slot. It is pinned on its first use."""
        slot = self._free.get()
        if slot not in self._pinned:
            arrays = list(chain.from_iterable(self.slots[slot].values()))
            self._pinned[slot] = Pinned(arrays, self.device)
        return slot

    def free_slot(self, slot: int) -> None:
        self._free.put(slot)

    def close(self) -> None:
        while self._pinned:
            _, pinned = self._pinned.popitem()
            pinned.close()


class DeviceShard:
    """Holds one shard's pictures on the device, from their decoding until the networks have seen them."""

    def __init__(self, resources: DeviceResources, memory: int) -> None:
        self.inputs = Inputs(memory, resources.setup)
        self._resources = resources
        self._device = resources.device
        self._slot: int | None = None
        with explaining_out_of_memory():
            self.pictures = {  # by side: uint8 (rows, side, side, 3)
                side: torch.empty(array.shape, dtype=torch.uint8, device=self._device)
                for side, array in self.inputs.pictures.items()
            }

    def decode(self, entries: np.ndarray) -> np.ndarray:
        """Decode the JPEGs in shared memory. Returns whether each was decoded, and leaves its strip there."""
        assert self._resources.decoder is not None
        with explaining_out_of_memory():
            return self._resources.decoder(self.inputs.jpegs, entries, self.pictures, self.inputs.strips)

    def compute(
        self,
        decoded_here: np.ndarray,
        rows: dict[str, np.ndarray],
        advance: Callable[[float], None] = lambda share: None,
    ) -> int:
        """Add the pictures that the worker process decoded, and compute each set's rows. Returns their slot."""
        assert self._resources.networks is not None
        with explaining_out_of_memory(), self._resources.copy_stream.current():
            self._slot = self._resources.take_slot()
            if len(decoded_here):
                self._upload_pictures(decoded_here)
            self._resources.networks(self.pictures, rows, self._resources.slots[self._slot], advance)
        return self._slot

    def _upload_pictures(self, rows: np.ndarray) -> None:
        for side, pictures in self.pictures.items():
            on_host = torch.from_numpy(self.inputs.pictures[side][: len(rows)])
            pictures.index_copy_(0, upload(rows, self._device), on_host.to(self._device, non_blocking=True))

    def release(self) -> None:
        """Free the slot, once its features are written or no longer wanted."""
        if self._slot is not None:
            self._resources.free_slot(self._slot)
            self._slot = None

    def new_shard(self) -> Shard:
        """An empty shard, for a caller that decodes in this process."""
        return Shard(self, self._resources.setup, self.inputs, self._resources.slots, refusing)


@contextmanager
def local_device_shard(
    device: torch.device, setup: Setup, decoder: "Decoder | None", networks: Runner | None
) -> Iterator[DeviceShard]:
    """Buffers with memory of their own, for use with no worker process."""
    with ExitStack() as stack:
        input_memory = memory_file()
        stack.callback(os.close, input_memory)
        feature_memory = memory_file()
        stack.callback(os.close, feature_memory)
        resources = DeviceResources(device, setup, feature_memory, decoder, networks)
        stack.callback(resources.close)
        yield DeviceShard(resources, input_memory)
