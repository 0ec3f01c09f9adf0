"""The few operations that differ by device. Feature maps are NCHW tensors in channels-last memory."""

import os
import shutil
from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]
Layer = Callable[..., Tensor]


class Ops:
    """Plain torch, for any device."""

    input_channels = 3
    name = "plain torch"
    suits_graphs = False
    precision = property(lambda self: str(self.dtype).removeprefix("torch."))

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # For the first layers: on pixels, bfloat16 costs more accuracy than in all the later layers together.
        self.precise = type(self)(device, torch.float32) if dtype == torch.bfloat16 else self

    def put(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device).to(self.dtype)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor.contiguous()

    def conv(self, weight: Tensor, stride: Pair, padding: Pair) -> Layer:
        """f(x) = conv(x)"""
        weight = self.put(weight)
        return lambda x: F.conv2d(x, weight, None, stride, padding)

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        """f(x, shortcut=0) = relu(conv(x) + bias + shortcut)"""
        weight, bias = self.put(weight), self.put(bias)

        def layer(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
            y = F.conv2d(x, weight, bias, stride, padding)
            return (y if shortcut is None else y.add_(shortcut)).relu_()

        return layer

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        """With a stride of 2."""
        return F.max_pool2d(x, size, 2, padding)

    def linear_gelu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")

    def add_norm(self, total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Add x to `total` in place, and return the layer norm of the sum."""
        return F.layer_norm(total.add_(x), weight.shape, weight, bias, eps)


class OneDnnOps(Ops):
    """The fused CPU convolutions that torch.compile would choose, with weights packed once."""

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        kernels, geometry = torch.ops.mkldnn, (list(padding), list(stride), [1, 1], 1)
        weight, bias, packed = self.put(weight), self.put(bias), None

        def layer(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
            nonlocal packed
            if packed is None:  # the best packing depends on the input's size
                packed = kernels._reorder_convolution_weight(weight, *geometry, list(x.shape))
            if shortcut is None:
                return kernels._convolution_pointwise(x, packed, bias, *geometry, "relu", [], "")
            return kernels._convolution_pointwise.binary(
                x, shortcut, packed, bias, *geometry, "add", 1.0, "relu", [], ""
            )

        return layer

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        if (size, padding) != (2, 0):
            return super().max_pool(x, size, padding)
        rows = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])  # max_pool2d would also work out indices
        return torch.maximum(rows[..., 0::2], rows[..., 1::2])


class CudnnOps(Ops):
    input_channels = 4  # a zero channel lets the first convolution use tensor cores

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        weight, bias = self.put(weight), self.put(bias)

        def layer(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
            if shortcut is None:
                return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, (1, 1), 1)
            return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, bias, stride, padding, (1, 1), 1)

        return layer

    def linear_gelu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])


class TritonOps(CudnnOps):
    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        from pipeline.networks import kernels

        return kernels.max_pool(x, size, padding)

    def add_norm(self, total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        from pipeline.networks import kernels

        return kernels.add_norm(total, x, weight, bias, eps)


def ops_for(device: torch.device) -> Ops:
    if device.type == "cuda":
        # Triton builds its launchers with a C compiler, which slim containers lack.
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        triton = compiler and find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0)
        return (TritonOps if triton else CudnnOps)(device, torch.float16)
    if not torch.backends.mkldnn.is_available():
        return Ops(device, torch.float32)
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return OneDnnOps(device, torch.bfloat16 if native else torch.float32)


def cpu_ops() -> list[Ops]:
    return [ops_for(torch.device("cpu")), Ops(torch.device("cpu"), torch.float32)]


def gpu_ops(device: torch.device) -> list[Ops]:
    return [TritonOps(device, torch.float16), CudnnOps(device, torch.float16), Ops(device, torch.float32)]
