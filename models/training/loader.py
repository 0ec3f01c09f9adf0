"""Cutting rows into batches, and moving batches to the device ahead of the training step."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = dict[str, Any]
BATCHES_AHEAD = 3


def in_order(count: int, batch_size: int) -> list[np.ndarray]:
    """The row numbers of each batch."""
    return [np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]


def shuffled(count: int, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Batches of random rows. A single last row joins the batch before it, because batch norm needs two."""
    if not count:
        return []
    end = count - 1 if batch_size > 1 else count
    cuts = range(batch_size, end, batch_size)
    return np.split(rng.permutation(count), cuts)


def prefetch(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """The same batches with their arrays as tensors on the device. Another thread makes them."""
    source = iter(batches)

    def make_next() -> Batch | None:
        batch = next(source, None)
        if batch is None:
            return None
        return {name: pinned(value, device) for name, value in batch.items()}

    pool = ThreadPoolExecutor(1, thread_name_prefix="loader")
    try:
        pending = deque(pool.submit(make_next) for _ in range(BATCHES_AHEAD))
        while (batch := pending.popleft().result()) is not None:
            pending.append(pool.submit(make_next))
            yield {name: to_device(value, device) for name, value in batch.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def to_device(value: Any, device: torch.device) -> Any:
    return value.to(device, non_blocking=True) if isinstance(value, Tensor) else value


def pinned(value: Any, device: torch.device) -> Any:
    """An array as a tensor, in pinned memory if it is bound for a GPU. Other values pass unchanged."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    needs_pin = isinstance(value, Tensor) and device.type == "cuda" and value.is_cpu
    return value.pin_memory() if needs_pin else value
