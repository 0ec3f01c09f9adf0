"""8-bit layers that take and return floats, for one picture at a time.

Each picture or token gets its own step, from its own largest value, so nothing is ever clipped. Calibration only
decides how the precision is shared between channels: a picture unlike those that it saw loses a little, not a lot.
"""

import functools
import math

import torch
from torch import Tensor

from pipeline.networks.int8.calibration import Inputs
from pipeline.networks.int8.product import Product
from pipeline.networks.int8.rounding import TINY, largest, round_weights, to_bytes
from pipeline.networks.ops import Pair

GROUP = 32  # channels that are mixed together; mixing costs time in proportion
MIDDLE = 128  # the byte that stands for zero in a signed input


def _balance(weight: Tensor, sizes: Tensor) -> Tensor:
    """What to divide each input channel by and multiply its weights by, so that neither has outliers."""
    weight_sizes = weight.square().mean(0).reshape(len(sizes), -1).mean(1).sqrt()
    # Channels that were silent during calibration may speak in other pictures.
    sizes, weight_sizes = (values.clamp_min(values.quantile(0.9) / 16) for values in (sizes, weight_sizes))
    return (sizes / weight_sizes).sqrt()


@functools.cache
def _hadamard(size: int) -> Tensor:
    """A rotation that spreads each channel evenly over all. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5


def _rotated(rows: Tensor) -> Tensor:
    size = math.gcd(GROUP, rows.shape[1])
    groups = rows.view(-1, size)
    # torch's own product would go to MKL, which keeps its best kernels for Intel's CPUs.
    return torch.ops.mkldnn._linear_pointwise(groups, _hadamard(size), None, "none", [], "").view(rows.shape)


class Conv:
    """A convolution of a map that follows a ReLU, and so has no negative values."""

    def __init__(
        self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair, relu: bool, inputs: Inputs, limit_pairs: bool
    ) -> None:
        balance = _balance(weight, inputs.size)
        self._gain = 1 / balance[:, None, None]
        whole, steps = round_weights(weight * balance[:, None, None], limit_pairs)
        # The bias makes up for what the rounding does to an average input.
        exact = weight.sum((2, 3)) @ inputs.mean
        rounded = steps * (whole.sum((2, 3)) @ (inputs.mean / balance))
        self._product = Product(whole, steps, bias + exact - rounded, stride, padding, relu)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """(1, channels, height, width). A `shortcut` may be overwritten."""
        x = x.float()
        peaks = x.permute(0, 2, 3, 1).flatten(0, 2).amax(0)
        step = max((peaks[:, None, None] * self._gain).max().item() / 255, TINY)
        return self._product(to_bytes(x, self._gain / step), step, None if shortcut is None else shortcut.float())


class Linear:
    """A transformer's linear layer.

    A few channels of a token, and a few weights of a row, are far larger than the rest, and would set a coarse step
    for all. So inputs and weights are both rotated, which flattens them and leaves their product as it was.
    """

    def __init__(self, weight: Tensor, bias: Tensor, inputs: Inputs, limit_pairs: bool) -> None:
        balance = _balance(weight, inputs.size)
        rotated = _rotated(weight * balance)
        whole, steps = round_weights(rotated.view(*weight.shape, 1, 1), limit_pairs)
        self._product = Product(whole, steps, -MIDDLE * steps * whole.sum((1, 2, 3)))
        self._bias = bias + weight @ inputs.mean
        self._gain = 1 / balance
        self._shift = -inputs.mean / balance

    def __call__(self, x: Tensor) -> Tensor:
        """(1, tokens, inputs) -> (1, tokens, outputs)"""
        tokens = _rotated(torch.addcmul(self._shift, x[0], self._gain))
        steps = (largest(tokens)[:, None] / 127).clamp_min_(TINY)
        sums = _as_rows(self._product(_as_map(to_bytes(tokens, 1 / steps, MIDDLE))))
        return torch.addcmul(self._bias, sums, steps, out=sums)[None]


def _as_map(rows: Tensor) -> Tensor:
    """(tokens, channels) as a channels-last map, one pixel wide. oneDNN's 1x1 convolution beats its matrix product."""
    return rows.reshape(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _as_rows(x: Tensor) -> Tensor:
    return x[0, :, :, 0].T
