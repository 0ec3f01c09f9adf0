"""Keeps users' encoded memories between predictions."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from models.camn.paper.network import Memory

CPU_BYTES = 2 << 30
GPU_SHARE = 0.5  # of free memory
NOT_CACHED = -1


class MemoryCache:
    """Encodes a user's memory when it is first read. The cache has a fixed size, and is emptied when it is full."""

    def __init__(self, encode: Callable[[np.ndarray], Memory], user_count: int) -> None:
        self.encode = encode
        self.memory: Memory = {}
        self._rows = np.full(user_count, NOT_CACHED)
        self._capacity = 0
        self._used = 0

    def rows(self, users: np.ndarray) -> Tensor:
        """These users' rows in `memory`, valid until the next call."""
        distinct = np.unique(users)
        if len(distinct) > self._capacity:
            self._allocate(distinct)
        missing = distinct[self._rows[distinct] == NOT_CACHED]
        if self._used + len(missing) > self._capacity:
            self._clear()
            missing = distinct
        if len(missing):
            self._add(missing)
        return torch.from_numpy(self._rows[users]).to(self.memory["inputs"].device, non_blocking=True)

    def _add(self, users: np.ndarray) -> None:
        start = self._used
        self._used += len(users)
        self._rows[users] = np.arange(start, self._used)
        for name, values in self.encode(users).items():
            self.memory[name][start : self._used] = values

    def _clear(self) -> None:
        self._rows[:] = NOT_CACHED
        self._used = 0

    def _allocate(self, users: np.ndarray) -> None:
        """Make room for as many users as fit in the allowed bytes, and at least for these."""
        sample = self.encode(users[:1])
        device = sample["inputs"].device
        allowed_bytes = GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else CPU_BYTES
        bytes_per_user = sum(values.nbytes for values in sample.values())
        fitting = min(len(self._rows), int(allowed_bytes / bytes_per_user))
        self._capacity = max(len(users), fitting)
        self.memory = {name: values.new_empty(self._capacity, *values.shape[1:]) for name, values in sample.items()}
        self._clear()
