"""Where a model runs, and at what precision."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from models.triton_trial import try_triton
from pipeline.networks.device import choose_device, has_bfloat16
from stores.errors import InputError

log = logging.getLogger("pool5")


def prepare_device(name: str | torch.device | None) -> torch.device:
    """Take the device that `extract` would choose, and check that training can run on it."""
    kind = None if name is None else str(name).partition(":")[0]
    if kind not in (None, "cpu", "cuda"):
        raise InputError(f"There is no device named {name!r}. Use cpu or cuda.")
    chosen, explanation = choose_device(kind)
    device = torch.device(name or chosen.type)  # `name` may also say which GPU
    if device.type == "cuda":
        try_triton(device)
    elif name is None and torch.cuda.device_count():  # there is a GPU, and it will be left idle
        log.warning(f"Device: {explanation}.")
    return device


def uses_bfloat16(device: torch.device, precision: str) -> bool:
    return precision == "bfloat16" or (precision == "auto" and has_bfloat16(device))


def autocast(device: torch.device, precision: str) -> torch.autocast:
    enabled = uses_bfloat16(device, precision)
    return torch.autocast(device.type, torch.bfloat16 if enabled else None, enabled=enabled)


@contextmanager
def inference(device: torch.device, precision: str) -> Iterator[None]:
    """Compute without gradients, at the precision of training."""
    with torch.no_grad(), autocast(device, precision):
        yield


@contextmanager
def one_thread() -> Iterator[int]:
    """Run torch on one thread, as small steps gain nothing from more. Gives the number of threads that it had."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
