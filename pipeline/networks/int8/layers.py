"""8-bit layers that take and return floats, for one picture at a time.

Each picture or token gets its own step, from its own largest value, so nothing is ever clipped. Calibration only
decides how the precision is shared between channels: a picture unlike those that it saw loses a little, not a lot.
"""

import functools
import math

import torch
from torch import Tensor

from pipeline.networks.int8.calibration import InputStatistics
from pipeline.networks.int8.convolution import IntegerConv
from pipeline.networks.int8.rounding import (
    LARGEST_SIGNED,
    LARGEST_UNSIGNED,
    SMALLEST_STEP,
    largest_magnitudes,
    round_weights,
    to_bytes,
)
from pipeline.networks.ops.onednn import packed_linear
from pipeline.networks.ops.plain import Layer, Pair

GROUP = 32  # channels that are mixed together; mixing costs time in proportion
SIGNED_ZERO = 128  # the byte that stands for zero in a signed input


class Conv:
    """A convolution of a map that follows a ReLU, and so has no negative values."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        stride: Pair,
        padding: Pair,
        relu: bool,
        inputs: InputStatistics,
        limit_pairs: bool,
    ) -> None:
        balance = _balance(weight, inputs.size)
        self._gain = 1 / balance[:, None, None]
        integers, steps = round_weights(weight * balance[:, None, None], limit_pairs)
        # The bias makes up for what the rounding does to an average input.
        exact = weight.sum((2, 3)) @ inputs.mean
        rounded = steps * (integers.sum((2, 3)) @ (inputs.mean / balance))
        self._conv = IntegerConv(integers, steps, bias + exact - rounded, stride, padding, relu)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """x is (1, channels, height, width). A `shortcut` may be overwritten."""
        x = x.float()
        channel_peaks = _as_rows(x).amax(0).view_as(self._gain)
        peak = channel_peaks.mul_(self._gain).max().item()
        step = max(peak / LARGEST_UNSIGNED, SMALLEST_STEP)
        return self._conv(to_bytes(x, self._gain / step), step, None if shortcut is None else shortcut.float())


class Linear:
    """A transformer's linear layer.

    A few channels of a token, and a few weights of a row, are far larger than the rest, and would set a coarse step
    for all. So the channels of both are mixed by a Hadamard matrix, which evens them out and keeps their product.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, inputs: InputStatistics, limit_pairs: bool, dtype: torch.dtype
    ) -> None:
        """The inputs are centred, balanced and mixed in `dtype`."""
        self._gain = (1 / _balance(weight, inputs.size)).to(dtype)
        self._shift = (-inputs.mean * self._gain).to(dtype)
        # The weights and the bias undo the gain and the shift as `dtype` has rounded them.
        balanced = weight / self._gain
        self._bias = bias - balanced @ self._shift.float()
        integers, steps = round_weights(_mix_channels(balanced).view(*weight.shape, 1, 1), limit_pairs)
        steps /= _group_size(weight) * LARGEST_SIGNED  # mixing both sides multiplies a product by the group's size
        self._conv = IntegerConv(integers, steps, -SIGNED_ZERO * steps * integers.sum((1, 2, 3)))

    def __call__(self, x: Tensor) -> Tensor:
        """(1, tokens, inputs) -> (1, tokens, outputs)"""
        balanced = torch.addcmul(self._shift, x[0].to(self._gain.dtype), self._gain)
        tokens = _mix_channels(balanced).float()
        peaks = largest_magnitudes(tokens).clamp_min_(SMALLEST_STEP).unsqueeze(1)
        rounded = to_bytes(tokens, LARGEST_SIGNED / peaks, SIGNED_ZERO, overwrite=True)
        sums = _as_rows(self._conv(_as_map(rounded)))
        return torch.addcmul(self._bias, sums, peaks, out=sums).unsqueeze(0)


def _balance(weight: Tensor, input_sizes: Tensor) -> Tensor:
    """What to divide each input channel by and multiply its weights by, so that neither has outliers."""
    weight_sizes = weight.square().mean(0).reshape(len(input_sizes), -1).mean(1).sqrt()
    return (_with_floor(input_sizes) / _with_floor(weight_sizes)).sqrt()


def _with_floor(sizes: Tensor) -> Tensor:
    """A channel that stayed near zero during calibration may be active in other pictures."""
    return sizes.clamp_min(sizes.quantile(0.9) / 16)


def _group_size(rows: Tensor) -> int:
    return math.gcd(GROUP, rows.shape[1])


def _mix_channels(rows: Tensor) -> Tensor:
    """Spread each channel evenly over the others of its group."""
    size = _group_size(rows)
    return _hadamard_layer(size, rows.dtype)(rows.view(-1, size)).view(rows.shape)


@functools.cache
def _hadamard_layer(size: int, dtype: torch.dtype) -> Layer:
    """The product with a Hadamard matrix. Its entries are 1 and -1, which bfloat16 holds exactly."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return packed_linear(matrix.to(dtype), None)


def _as_map(rows: Tensor) -> Tensor:
    """(tokens, channels) as a channels-last map, one pixel wide.

    On a CPU without VNNI, oneDNN's 1x1 convolution is faster than its matrix product.
    """
    return rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _as_rows(x: Tensor) -> Tensor:
    """A channels-last map as (pixels, channels)."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)
