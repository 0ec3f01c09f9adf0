"""Whole batches from the store's memory maps to the device, ahead of the step."""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.pictures.source import PictureSource
from stores import FeatureStore

Batch = dict[str, Any]
BATCHES_AHEAD = 3
CHUNK_BYTES = 32 << 20  # of pictures read at a time when passing over all of them
RESIDENT_SHARE = 0.4  # of free GPU memory; the rest is for the network


class ImageBank:
    """The features of some rows' pictures. `rows[i]` is the picture of row i, or -1 for none."""

    def __init__(
        self, store: FeatureStore | PictureSource, name: str, hashes: Sequence[str | None], device: torch.device
    ) -> None:
        distinct = list(dict.fromkeys(filter(None, hashes)))
        numbers: dict[str | None, int] = {value: i for i, value in enumerate(distinct)}
        self.rows = np.array([numbers.get(value, -1) for value in hashes], dtype=np.int64)
        self.selection = store.select(name, distinct)
        self.shape: tuple[int, ...] = tuple(self.selection.shape)
        self.device = device
        self._spare: deque[np.ndarray] = deque(maxlen=BATCHES_AHEAD + 2)

    def gather(self, rows: np.ndarray) -> Tensor:
        """Float16 features, (*rows.shape, *shape), with zeros where a row is -1."""
        rows = np.asarray(rows, dtype=np.int64)
        if self._resident is not None:
            return self._resident[to_device(_pinned(rows, self.device), self.device)]
        return self._read(rows.ravel()).view(*rows.shape, *self.shape)

    def pooled(self) -> np.ndarray:
        """The mean over regions for each row of the table, float32, with zeros for no picture."""
        means = torch.zeros(len(self.selection) + 1, self.shape[-1])
        for part, features in self._chunks():
            regions = features.to(self.device).view(len(features), -1, self.shape[-1])
            means[part] = regions.mean(1, dtype=torch.float32).cpu()
        return means.numpy()[self.rows]

    @cached_property
    def _resident(self) -> Tensor | None:
        """All the pictures in GPU memory if they fit, then a row of zeros for index -1."""
        if self.device.type != "cuda":
            return None
        shape = (len(self.selection) + 1, *self.shape)
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if 2 * np.prod(shape) > RESIDENT_SHARE * (torch.cuda.mem_get_info(self.device)[0] + unused):
            return None
        resident = torch.zeros(shape, dtype=torch.float16, device=self.device)
        for part, features in self._chunks():
            resident[part].copy_(features, non_blocking=True)
        return resident

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        size = max(1, CHUNK_BYTES // (2 * int(np.prod(self.shape))))
        for rows in in_order(len(self.selection), size):
            yield slice(rows[0], rows[-1] + 1), self._read(rows)

    def _buffer(self, count: int) -> Tensor:
        """Memory that an earlier batch has let go of, as page faults in fresh memory cost more than the copy."""
        shape = (count, *self.shape)
        if self.device.type == "cuda":  # torch reuses pinned memory itself
            return torch.empty(shape, dtype=torch.float16, pin_memory=True)
        size = math.prod(shape)
        memory = np.empty(0, np.float16)
        with suppress(IndexError):
            memory = self._spare.pop()
        if len(memory) < size:
            memory = np.empty(size, np.float16)
        view = memory[:size].reshape(shape)
        weakref.finalize(view, self._spare.append, memory)  # the tensor and all its views keep `view` alive
        return torch.from_numpy(view)

    def _read(self, rows: np.ndarray) -> Tensor:
        out = self._buffer(len(rows))
        missing = rows < 0
        if not missing.all():
            rows = np.maximum(rows, 0)
            if self.selection.scales is None:
                self.selection.gather(rows, out=out.numpy())
            else:
                scales = torch.from_numpy(self.selection.scales[rows])
                out.copy_(torch.from_numpy(self.selection.gather(rows)))
                out.view(len(rows), -1).mul_(scales[:, None])
        out.numpy()[missing] = 0
        return out


def in_order(count: int, batch_size: int) -> list[np.ndarray]:
    return [np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]


def shuffled(count: int, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Batches in random order. A last row joins the batch before it, for batch norm's sake."""
    cuts = range(batch_size, count - 1 if batch_size > 1 else count, batch_size)
    return np.split(rng.permutation(count), cuts) if count else []


def prefetch(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """The same batches with their arrays as tensors on the device, made in another thread."""
    source = iter(batches)

    def make() -> Batch | None:
        batch = next(source, None)
        return batch and {name: _pinned(value, device) for name, value in batch.items()}

    pool = ThreadPoolExecutor(1, thread_name_prefix="loader")
    try:
        pending = deque(pool.submit(make) for _ in range(BATCHES_AHEAD))
        while (batch := pending.popleft().result()) is not None:
            pending.append(pool.submit(make))
            yield {name: to_device(value, device) for name, value in batch.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def to_device(value: Any, device: torch.device) -> Any:
    return value.to(device, non_blocking=True) if isinstance(value, Tensor) else value


def _pinned(value: Any, device: torch.device) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    needs_pin = isinstance(value, Tensor) and device.type == "cuda" and value.is_cpu
    return value.pin_memory() if needs_pin else value
