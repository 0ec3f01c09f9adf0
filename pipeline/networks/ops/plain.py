"""The operations that a network is built from, in plain torch. The faster implementations override them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]
Layer = Callable[..., Tensor]
Network = Callable[[Tensor], Tensor]  # normalised pictures (n, channels, height, width) -> features, channels last


class Ops:
    """Builds layers from weights, for one device and one floating-point type."""

    name = "plain torch"
    input_channels = 3

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # For the first layers: on pixels, bfloat16 costs more accuracy than in all the later layers together.
        self.precise = type(self)(device, torch.float32) if dtype == torch.bfloat16 else self

    @property
    def precision(self) -> str:
        return dtype_name(self.dtype)

    def for_weights(self, weights_hash: str) -> "Ops | None":
        """Faster operations that are calibrated for these weights, if there are any. They take one picture a call."""
        return None

    def for_layer(self, name: str) -> "Ops":
        """The operations that build the layer of this name."""
        return self

    def put(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, in this type, and channels last if it has four dimensions."""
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
            if shortcut is not None:
                y.add_(shortcut)
            return y.relu_()

        return layer

    def max_pool(self, x: Tensor, size: int, padding: int) -> Tensor:
        """Max pooling with a stride of 2."""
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
        """Scaled dot-product attention. Each argument is (pictures, heads, tokens, width)."""
        return F.scaled_dot_product_attention(query.to(self.dtype), key.to(self.dtype), value.to(self.dtype))

    def add_norm(self, total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Add x to `total` in place, and return the layer norm of the sum."""
        return F.layer_norm(total.add_(x), weight.shape, weight, bias, eps)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
