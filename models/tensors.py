"""Small operations on tensors, and on the named sets of them that a run saves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stores.errors import InputError
from stores.files import atomic_path

T = TypeVar("T")
MASKED = -1e4  # a score that softmax turns into 0, and that float16 still holds


def masked_softmax(scores: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """A softmax over the places that `mask` allows. It is all zeros if the mask allows none."""
    return scores.masked_fill(~mask, MASKED).softmax(dim, dtype=scores.dtype) * mask


def weighted(weights: Tensor, items: Tensor) -> Tensor:
    """The weighted sum of items: (B, n) and (B, n, d) give (B, d)."""
    return (weights[:, None].to(items.dtype) @ items).squeeze(1)


def as_compute(values: Tensor) -> Tensor:
    """Convert to the type that matrix products now run in, so that each layer that reads it need not."""
    kind = values.device.type
    return values.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The same tensors, each named `prefix/name`."""
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def under(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """The inverse of `prefixed`."""
    return {name[len(prefix) + 1 :]: value for name, value in tensors.items() if name.startswith(f"{prefix}/")}


def save_tensors(
    tensors: Mapping[str, Tensor | np.ndarray], path: Path, metadata: dict[str, str] | None = None
) -> None:
    copies = {name: _cpu_copy(value) for name, value in tensors.items()}
    with atomic_path(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors ignores the umask, and lets only the owner read
        save_file(copies, temporary, metadata)
        temporary.chmod(mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata in a safetensors file."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it, or train a new run.") from None


def _cpu_copy(value: Tensor | np.ndarray) -> Tensor:
    """safetensors refuses views of shared memory, such as an LSTM's weights."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value).contiguous()
    return value.detach().to("cpu", copy=True).contiguous()
