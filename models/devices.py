"""Where a model runs, and at what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stores.errors import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise InputError(f"There is no device named {name!r}. Use cpu or cuda.")
    if str(name) != "cpu" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA GPU on this machine. Use --device cpu.")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def uses_bfloat16(device: torch.device, precision: str) -> bool:
    return precision == "bfloat16" or (precision == "auto" and has_bfloat16(device))


def autocast(device: torch.device, precision: str) -> torch.autocast:
    enabled = uses_bfloat16(device, precision)
    return torch.autocast(device.type, torch.bfloat16 if enabled else None, enabled=enabled)


@contextmanager
def one_thread() -> Iterator[int]:
    """For small steps, whose threads would mostly wait for each other. Gives the number that there were."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
