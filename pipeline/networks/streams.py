"""CUDA streams, events and pinned memory, in wrappers that do nothing on a CPU."""

from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
import torch
from torch import Tensor


class Stream:
    """A queue of GPU work that runs beside the others. A GPU has about eight queues, so make few of these."""

    def __init__(self, device: torch.device, urgent: bool = False) -> None:
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)

    def current(self) -> AbstractContextManager:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


class Event:
    """Marks the point that the current stream's queue has reached, so that others can wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(blocking=True)  # else a waiting thread spins on a core
            self._event.record()

    def hold_stream(self) -> None:
        """Make what is queued next on the current stream wait for this event."""
        if self._event is not None:
            self._event.wait()

    def wait(self) -> None:
        """Block this thread until the stream has reached this event."""
        if self._event is not None:
            self._event.synchronize()


def wait_for_stream(device: torch.device) -> None:
    Event(device).wait()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy with no wait for the stream. Indexing a tensor by a list, or a plain `to`, would wait for it."""
    return torch.from_numpy(array.copy()).to(device, non_blocking=True)


class Pinned:
    """Pins host arrays so that a GPU writes them directly. If the driver refuses, copies are slower but right."""

    def __init__(self, arrays: list[np.ndarray], device: torch.device) -> None:
        self._arrays: list[np.ndarray] = []
        if device.type != "cuda":
            return
        for array in arrays:
            error_code = torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0)
            if int(error_code) == 0:
                self._arrays.append(array)
            else:
                with suppress(RuntimeError):  # CUDA reports the refusal once more, at this thread's next kernel
                    torch.ones(1, device=device)

    def close(self) -> None:
        while self._arrays:
            torch.cuda.cudart().cudaHostUnregister(self._arrays.pop().ctypes.data)
