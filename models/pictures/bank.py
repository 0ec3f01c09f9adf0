"""Whole batches of picture features, gathered from the store's memory maps."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from models.pictures.source import PictureSource
from models.training.loader import BATCHES_AHEAD, in_order, pinned, to_device
from stores import FeatureStore

NO_PICTURE = -1
FLOAT16_BYTES = 2
CHUNK_BYTES = 32 << 20  # read at a time when passing over all the pictures
RESIDENT_SHARE = 0.4  # of free GPU memory; the rest is for the network


class ImageBank:
    """The features of some table rows' pictures. `rows[i]` is the number of row i's picture, or -1 for none."""

    def __init__(
        self, store: FeatureStore | PictureSource, name: str, hashes: Sequence[str | None], device: torch.device
    ) -> None:
        distinct = list(dict.fromkeys(filter(None, hashes)))
        numbers: dict[str | None, int] = {value: number for number, value in enumerate(distinct)}
        self.rows = np.array([numbers.get(value, NO_PICTURE) for value in hashes], dtype=np.int64)
        self.selection = store.select(name, distinct)
        self.shape: tuple[int, ...] = tuple(self.selection.shape)
        self.device = device
        self._free_buffers: deque[np.ndarray] = deque(maxlen=BATCHES_AHEAD + 2)

    def gather(self, rows: np.ndarray) -> Tensor:
        """Float16 features, (*rows.shape, *shape), with zeros where a row is -1."""
        rows = np.asarray(rows, dtype=np.int64)
        if self._resident is not None:
            return self._resident[to_device(pinned(rows, self.device), self.device)]
        return self._read(rows.ravel()).view(*rows.shape, *self.shape)

    def pooled(self) -> np.ndarray:
        """The mean over the regions for each table row, in float32, with zeros for no picture."""
        channels = self.shape[-1]
        means = torch.zeros(len(self.selection) + 1, channels)  # index -1 reads the last row, which stays zero
        for part, features in self._chunks():
            regions = features.to(self.device).view(len(features), -1, channels)
            means[part] = regions.mean(1, dtype=torch.float32).cpu()
        return means.numpy()[self.rows]

    @cached_property
    def _resident(self) -> Tensor | None:
        """All the pictures in GPU memory if they fit, followed by a row of zeros for index -1."""
        if self.device.type != "cuda":
            return None
        shape = (len(self.selection) + 1, *self.shape)
        free_in_torch = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free_in_driver, _ = torch.cuda.mem_get_info(self.device)
        if FLOAT16_BYTES * math.prod(shape) > RESIDENT_SHARE * (free_in_driver + free_in_torch):
            return None
        resident = torch.zeros(shape, dtype=torch.float16, device=self.device)
        for part, features in self._chunks():
            resident[part].copy_(features, non_blocking=True)
        return resident

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        size = max(1, CHUNK_BYTES // (FLOAT16_BYTES * math.prod(self.shape)))
        for rows in in_order(len(self.selection), size):
            yield slice(rows[0], rows[-1] + 1), self._read(rows)

    def _buffer(self, count: int) -> Tensor:
        """Reuse the memory of an earlier batch, as page faults in fresh memory cost more than the copy."""
        shape = (count, *self.shape)
        if self.device.type == "cuda":  # torch reuses pinned memory itself
            return torch.empty(shape, dtype=torch.float16, pin_memory=True)
        size = math.prod(shape)
        try:
            memory = self._free_buffers.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.float16)
        view = memory[:size].reshape(shape)
        weakref.finalize(view, self._free_buffers.append, memory)  # the tensor and all its views keep `view` alive
        return torch.from_numpy(view)

    def _read(self, rows: np.ndarray) -> Tensor:
        out = self._buffer(len(rows))
        missing = rows == NO_PICTURE
        if not missing.all():
            rows = np.maximum(rows, 0)
            if self.selection.scales is None:
                self.selection.gather(rows, out=out.numpy())
            else:  # the store keeps 8-bit values, with a scale for each picture
                scales = torch.from_numpy(self.selection.scales[rows])
                out.copy_(torch.from_numpy(self.selection.gather(rows)))
                out.view(len(rows), -1).mul_(scales[:, None])
        out.numpy()[missing] = 0
        return out
