"""Keeping a GPU's queues full while the host gets on. On a CPU all of this does nothing."""

from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
import torch
from torch import Tensor


class Stream:
    """A queue of GPU work that runs beside the others. A GPU has about eight queues, so there must be few of these."""

    def __init__(self, device: torch.device, urgent: bool = False) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1 if urgent else 0) if device.type == "cuda" else None

    def current(self) -> AbstractContextManager:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


class Mark:
    """A place in the current stream's work."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(blocking=True)  # else a waiting thread spins on a core
            self._event.record()

    def hold_stream(self) -> None:
        """Make what is queued next on the current stream wait for this place."""
        if self._event is not None:
            self._event.wait()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def wait_for_stream(device: torch.device) -> None:
    Mark(device).wait()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy with no wait for the stream. Indexing a tensor by a list, or a plain `to`, would wait for it."""
    return torch.from_numpy(array.copy()).to(device, non_blocking=True)


class Pinned:
    """Host arrays that a GPU writes directly. Where the driver will not lock them, copies are slower but right."""

    def __init__(self, arrays: list[np.ndarray], device: torch.device) -> None:
        self._arrays = []
        for array in arrays if device.type == "cuda" else ():
            if int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0)) == 0:
                self._arrays.append(array)
            else:
                with suppress(RuntimeError):  # CUDA reports the refusal once more, at this thread's next kernel
                    torch.ones(1, device=device)

    def close(self) -> None:
        while self._arrays:
            torch.cuda.cudart().cudaHostUnregister(self._arrays.pop().ctypes.data)
