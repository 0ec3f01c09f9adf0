"""Users' memory keys, kept between predictions."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from models.camn.paper.network import Memory

CPU_BYTES = 2 << 30
GPU_SHARE = 0.5  # of free memory


class KeyCache:
    """Computes a user's memory when it is first read. It has a fixed size, and starts afresh when full."""

    def __init__(self, remember: Callable[[np.ndarray], Memory], users: int) -> None:
        self.remember = remember
        self.memory: Memory = {}
        self._rows = np.full(users, -1)
        self._size = self._used = 0

    def rows(self, users: np.ndarray) -> Tensor:
        """These users' rows in `memory`, valid until the next call."""
        distinct = np.unique(users)
        if len(distinct) > self._size:
            self._allocate(distinct)
        new = distinct[self._rows[distinct] < 0]
        if self._used + len(new) > self._size:
            self._rows[:], self._used, new = -1, 0, distinct
        if len(new):
            start, self._used = self._used, self._used + len(new)
            self._rows[new] = np.arange(start, self._used)
            for name, values in self.remember(new).items():
                self.memory[name][start : self._used] = values
        return torch.from_numpy(self._rows[users]).to(self.memory["inputs"].device, non_blocking=True)

    def _allocate(self, users: np.ndarray) -> None:
        sample = self.remember(users[:1])
        device = sample["inputs"].device
        room = GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else CPU_BYTES
        fitting = int(room / sum(values.nbytes for values in sample.values()))
        self._size = max(len(users), min(len(self._rows), fitting))
        self.memory = {name: values.new_empty(self._size, *values.shape[1:]) for name, values in sample.items()}
        self._rows[:], self._used = -1, 0
