"""Fused layers for NVIDIA GPUs."""

import torch
from torch import Tensor

from pipeline.networks.ops.plain import Layer, Ops, Pair


class CudnnOps(Ops):
    """Fuses each convolution with its ReLU, and a linear layer with its GELU."""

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
            rows = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)
            return rows.unflatten(0, x.shape[:-1])

        return layer


class TritonOps(CudnnOps):
    """Adds the Triton kernels. They are imported on first use, so that the start-up check catches a missing Triton."""

    name = "cuDNN with Triton"

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        from pipeline.networks.ops import kernels

        return kernels.max_pool(x, size, padding)

    def add_norm(self, total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        from pipeline.networks.ops import kernels

        return kernels.add_norm(total, x, weight, bias, eps)
