"""Floating-point layers for CPUs, on the oneDNN library inside torch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.networks.ops.plain import Layer, Ops, Pair


class PackedWeights:
    """Caches a layer's weights in oneDNN's layout, which depends on the input's size and on the number of threads.

    Given another layout, oneDNN silently converts it on every call, and that can take longer than the whole network.
    """

    def __init__(self, pack: Callable[[list[int]], Tensor]) -> None:
        """`pack` takes the shape of an input."""
        self._pack = pack
        self._packed: dict[tuple[torch.Size, int], Tensor] = {}

    def for_input(self, x: Tensor) -> Tensor:
        key = (x.shape, torch.get_num_threads())
        if key not in self._packed:  # threads that race here only repeat each other's work
            self._packed[key] = self._pack(list(x.shape))
        return self._packed[key]


def packed_conv(
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    activation: str = "none",
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Layer:
    """f(x, shortcut=0) = activation(conv(x) + bias + shortcut). `activation` is oneDNN's name, such as "relu"."""
    kernels = torch.ops.mkldnn
    geometry = (list(padding), list(stride), list(dilation), groups)
    packed = PackedWeights(lambda shape: kernels._reorder_convolution_weight(weight, *geometry, shape))

    def layer(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = x.to(weight.dtype)
        convolution = (packed.for_input(x), bias, *geometry)
        if shortcut is None:
            return kernels._convolution_pointwise(x, *convolution, activation, [], "")
        shortcut = shortcut.to(weight.dtype)
        return kernels._convolution_pointwise.binary(x, shortcut, *convolution, "add", 1.0, activation, [], "")

    return layer


def packed_linear(weight: Tensor, bias: Tensor | None) -> Layer:
    """f(x) = x @ weight.T + bias. torch would ask MKL, which keeps its best kernels for Intel's CPUs."""
    kernels = torch.ops.mkldnn
    packed = PackedWeights(lambda shape: kernels._reorder_linear_weight(weight, math.prod(shape[:-1])))
    return lambda x: kernels._linear_pointwise(x.to(weight.dtype), packed.for_input(x), bias, "none", [], "")


class OneDnnOps(Ops):
    """The fused CPU layers that torch.compile would choose, with weights packed once."""

    name = "oneDNN"

    def conv(self, weight: Tensor, stride: Pair, padding: Pair) -> Layer:
        return packed_conv(self.put(weight), None, stride, padding)

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        return packed_conv(self.put(weight), self.put(bias), stride, padding, "relu")

    def linear(self, weight: Tensor, bias: Tensor) -> Layer:
        return packed_linear(self.put(weight), self.put(bias))

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        if (size, padding) != (2, 0):
            return super().max_pool(x, size, padding)
        rows = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])  # max_pool2d would also work out indices
        return torch.maximum(rows[..., 0::2], rows[..., 1::2])
