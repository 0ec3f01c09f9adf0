"""oneDNN's convolution of uint8 inputs with int8 weights. Every 8-bit layer is built on it."""

import functools

import torch
from torch import Tensor

from pipeline.networks.ops import Packings, Pair


class Product:
    """f(x, step) = conv(x * step, whole * steps) + bias, in float32, with a ReLU if asked."""

    def __init__(
        self,
        whole: Tensor,
        steps: Tensor,
        bias: Tensor,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        relu: bool = False,
    ) -> None:
        whole = whole.to(torch.int8, memory_format=torch.contiguous_format)
        self._steps = steps
        self._zero_points = torch.zeros(len(steps), dtype=torch.int64)
        self._bias = bias
        self._geometry = (list(stride), list(padding), [1, 1], 1)
        self._activation = "relu" if relu else "none"
        self._packings = Packings(
            functools.partial(torch.ops.onednn.qconv_prepack, whole, steps, 1.0, 0, *self._geometry)
        )

    def __call__(self, x: Tensor, step: float = 1.0, shortcut: Tensor | None = None) -> Tensor:
        """A `shortcut` is added before the ReLU, and is overwritten with the result."""
        kernels = torch.ops.onednn
        operands = (x, step, 0, self._packings.for_input(x), self._steps, self._zero_points)
        settings = (self._bias, *self._geometry, 1.0, 0, torch.float32)  # a float output has scale 1 and zero point 0
        activation: tuple[str, list[float], str] = (self._activation, [], "")
        if shortcut is None:
            return kernels.qconv_pointwise(*operands, *settings, *activation)
        return kernels.qconv2d_pointwise.binary(*operands, shortcut, *settings, 1.0, 0, "sum", 1.0, *activation)


@functools.cache
def sums_saturate() -> bool:
    """Whether the largest products come out wrong, as they do without VNNI.

    The CPU's flags would not tell, since ONEDNN_MAX_CPU_ISA can forbid instructions that it has.
    """
    channels = 64
    x = torch.full((1, channels, 16, 16), 255, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    for side in (1, 3):  # oneDNN has other kernels for each
        whole = torch.full((channels, channels, side, side), 127)
        sums = Product(whole, torch.ones(channels), torch.zeros(channels))(x)
        if sums.min() < 0.99 * 255 * whole[0].sum():
            return True
    return False
