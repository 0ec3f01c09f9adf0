"""Small operations on tensors, and on the named sets of them that a run saves."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
MASKED = -1e4  # a score that softmax turns into 0, and that float16 still holds


def masked_softmax(scores: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """All zeros where nothing is allowed."""
    return scores.masked_fill(~mask, MASKED).softmax(dim, dtype=scores.dtype) * mask


def weighted(weights: Tensor, items: Tensor) -> Tensor:
    """The weighted sum of items: (B, n) and (B, n, d) give (B, d)."""
    return (weights[:, None].to(items.dtype) @ items).squeeze(1)


def as_compute(values: Tensor) -> Tensor:
    """In the type that matrix products now run in. A tensor that many layers read is then converted once."""
    kind = values.device.type
    return values.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def under(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """The inverse of `prefixed`."""
    return {name[len(prefix) + 1 :]: value for name, value in tensors.items() if name.startswith(f"{prefix}/")}
