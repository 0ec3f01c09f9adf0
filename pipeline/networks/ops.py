"""The few operations that differ by device. Feature maps are NCHW tensors in channels-last memory."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.networks.device import has_bfloat16

Pair = tuple[int, int]
Layer = Callable[..., Tensor]


class Ops:
    """Plain torch, for any device."""

    name = "plain torch"
    input_channels = 3

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # For the first layers: on pixels, bfloat16 costs more accuracy than in all the later layers together.
        self.precise = type(self)(device, torch.float32) if dtype == torch.bfloat16 else self

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def for_weights(self, weights_hash: str) -> "Ops | None":
        """Faster operations that suit these very weights, if there are any. They take one picture at a time."""
        return None

    def for_layer(self, name: str) -> "Ops":
        """The operations that build the layer of this name."""
        return self

    def put(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device).to(self.dtype)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor.contiguous()

    def conv(self, weight: Tensor, stride: Pair, padding: Pair) -> Layer:
        """f(x) = conv(x)"""
        weight = self.put(weight)
        return lambda x: F.conv2d(x.to(self.dtype), weight, None, stride, padding)

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        """f(x, shortcut=0) = relu(conv(x) + bias + shortcut)"""
        weight, bias = self.put(weight), self.put(bias)

        def layer(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
            y = F.conv2d(x.to(self.dtype), weight, bias, stride, padding)
            return (y if shortcut is None else y.add_(shortcut)).relu_()

        return layer

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        """With a stride of 2."""
        return F.max_pool2d(x, size, 2, padding)

    def linear(self, weight: Tensor, bias: Tensor) -> Layer:
        """f(x) = x @ weight.T + bias"""
        weight, bias = self.put(weight), self.put(bias)
        return lambda x: F.linear(x.to(self.dtype), weight, bias)

    def linear_gelu(self, weight: Tensor, bias: Tensor) -> Layer:
        """f(x) = gelu(x @ weight.T + bias)"""
        linear = self.linear(weight, bias)
        return lambda x: F.gelu(linear(x), approximate="tanh")

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is (pictures, heads, tokens, width)."""
        return F.scaled_dot_product_attention(query.to(self.dtype), key.to(self.dtype), value.to(self.dtype))

    def add_norm(self, total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Add x to `total` in place, and return the layer norm of the sum."""
        return F.layer_norm(total.add_(x), weight.shape, weight, bias, eps)


class Packings:
    """A layer's weights in oneDNN's layout, which depends on the input's size and on the number of threads.

    Given another layout, oneDNN silently converts it on every call, and that can take longer than the whole network.
    """

    def __init__(self, pack: Callable[[list[int]], Tensor]) -> None:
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
    then: str,
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Layer:
    """f(x, shortcut=0) = then(conv(x) + bias + shortcut) in oneDNN, where `then` is "relu" or "none"."""
    kernels = torch.ops.mkldnn
    geometry = (list(padding), list(stride), list(dilation), groups)
    packings = Packings(lambda shape: kernels._reorder_convolution_weight(weight, *geometry, shape))

    def layer(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        packed = packings.for_input(x)
        x = x.to(weight.dtype)
        if shortcut is None:
            return kernels._convolution_pointwise(x, packed, bias, *geometry, then, [], "")
        shortcut = shortcut.to(weight.dtype)
        return kernels._convolution_pointwise.binary(x, shortcut, packed, bias, *geometry, "add", 1.0, then, [], "")

    return layer


def packed_linear(weight: Tensor, bias: Tensor | None) -> Layer:
    """f(x) = x @ weight.T + bias in oneDNN. torch would ask MKL, which keeps its best kernels for Intel's CPUs."""
    kernels = torch.ops.mkldnn
    packings = Packings(lambda shape: kernels._reorder_linear_weight(weight, math.prod(shape[:-1])))
    return lambda x: kernels._linear_pointwise(x.to(weight.dtype), packings.for_input(x), bias, "none", [], "")


class OneDnnOps(Ops):
    """The fused CPU layers that torch.compile would choose, with weights packed once."""

    name = "oneDNN"

    def conv(self, weight: Tensor, stride: Pair, padding: Pair) -> Layer:
        return packed_conv(self.put(weight), None, stride, padding, "none")

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        return packed_conv(self.put(weight), self.put(bias), stride, padding, "relu")

    def linear(self, weight: Tensor, bias: Tensor) -> Layer:
        return packed_linear(self.put(weight), self.put(bias))

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        if (size, padding) != (2, 0):
            return super().max_pool(x, size, padding)
        rows = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])  # max_pool2d would also work out indices
        return torch.maximum(rows[..., 0::2], rows[..., 1::2])


class CudnnOps(Ops):
    name = "cuDNN"
    input_channels = 4  # a zero channel lets the first convolution use tensor cores

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        weight, bias = self.put(weight), self.put(bias)

        def layer(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
            if shortcut is None:
                return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, (1, 1), 1)
            return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, bias, stride, padding, (1, 1), 1)

        return layer

    def linear_gelu(self, weight: Tensor, bias: Tensor) -> Layer:
        weight, bias = self.put(weight), self.put(bias)

        def layer(x: Tensor) -> Tensor:
            return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])

        return layer


class TritonOps(CudnnOps):
    name = "cuDNN with Triton"

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        from pipeline.networks import kernels

        return kernels.max_pool(x, size, padding)

    def add_norm(self, total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        from pipeline.networks import kernels

        return kernels.add_norm(total, x, weight, bias, eps)


def ops_for(device: torch.device) -> Ops:
    """Floating-point operations that are quick on this device, and need no probe."""
    if device.type == "cuda":
        return Ops(device, torch.float16)
    if not torch.backends.mkldnn.is_available():
        return Ops(device, torch.float32)
    return OneDnnOps(device, torch.bfloat16 if has_bfloat16(device) else torch.float32)
