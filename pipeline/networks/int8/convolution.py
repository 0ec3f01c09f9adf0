"""oneDNN's convolution of uint8 inputs with int8 weights. Every 8-bit layer is built on it."""

import functools

import torch
from torch import Tensor

from pipeline.networks.int8.rounding import LARGEST_SIGNED, LARGEST_UNSIGNED
from pipeline.networks.ops.onednn import PackedWeights
from pipeline.networks.ops.plain import Pair

UNSCALED = (1.0, 0)  # the step and the zero point that oneDNN wants to be told for a float tensor


class IntegerConv:
    """Computes conv(x * step, integers * weight_steps) + bias in float32, with a ReLU if asked."""

    def __init__(
        self,
        integers: Tensor,
        weight_steps: Tensor,
        bias: Tensor,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        relu: bool = False,
    ) -> None:
        integers = integers.to(torch.int8, memory_format=torch.contiguous_format)
        self._weight_steps = weight_steps
        self._weight_zero_points = torch.zeros(len(weight_steps), dtype=torch.int64)
        self._bias = bias
        dilation, groups = [1, 1], 1
        self._geometry = (list(stride), list(padding), dilation, groups)
        self._activation: tuple[str, list[float], str] = ("relu" if relu else "none", [], "")
        pack = functools.partial(torch.ops.onednn.qconv_prepack, integers, weight_steps, *UNSCALED, *self._geometry)
        self._packed = PackedWeights(pack)

    def __call__(self, x: Tensor, step: float = 1.0, shortcut: Tensor | None = None) -> Tensor:
        """A `shortcut` is added before the ReLU, and is overwritten with the result."""
        kernels = torch.ops.onednn
        zero_point = 0
        inputs = (x, step, zero_point)
        weights = (self._packed.for_input(x), self._weight_steps, self._weight_zero_points)
        settings = (self._bias, *self._geometry, *UNSCALED, torch.float32)
        if shortcut is None:
            return kernels.qconv_pointwise(*inputs, *weights, *settings, *self._activation)
        addition = (*UNSCALED, "sum", 1.0)
        return kernels.qconv2d_pointwise.binary(*inputs, *weights, shortcut, *settings, *addition, *self._activation)


@functools.cache
def sums_saturate() -> bool:
    """Whether the largest products come out wrong, as they do without VNNI.

    The CPU's flags would not tell, since ONEDNN_MAX_CPU_ISA can forbid instructions that it has.
    """
    channels = 64
    x = torch.full((1, channels, 16, 16), LARGEST_UNSIGNED, dtype=torch.uint8)
    x = x.contiguous(memory_format=torch.channels_last)
    for side in (1, 3):  # oneDNN has other kernels for each
        integers = torch.full((channels, channels, side, side), LARGEST_SIGNED)
        sums = IntegerConv(integers, torch.ones(channels), torch.zeros(channels))(x)
        if sums.min() < 0.99 * LARGEST_UNSIGNED * integers[0].sum():
            return True
    return False
