"""The operations that put a calibrated network's layers in 8 bits."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.networks.int8 import calibration, layers
from pipeline.networks.int8.calibration import Calibration, Inputs
from pipeline.networks.int8.product import sums_saturate
from pipeline.networks.ops import Layer, OneDnnOps, Ops, Pair


class Int8Ops(OneDnnOps):
    """8 bits for the weights that have a calibration. Any others run as they do with `OneDnnOps`."""

    name = "oneDNN int8"

    def __init__(self, device: torch.device, dtype: torch.dtype, folder: Path = calibration.FOLDER) -> None:
        """`dtype` is that of the layers that stay in float."""
        super().__init__(device, dtype)
        self._folder = folder

    @property
    def precision(self) -> str:
        return f"int8 and {super().precision}"

    def for_weights(self, weights_hash: str) -> Ops | None:
        known = calibration.load(weights_hash, self._folder)
        return CalibratedOps(known, OneDnnOps(self.device, self.dtype), sums_saturate()) if known else None


class CalibratedOps(OneDnnOps):
    """For one network. What lies between its layers, such as the norms and the residual sums, is in float32."""

    def __init__(self, known: Calibration, floats: Ops, limit_pairs: bool) -> None:
        """`floats` builds the layers that `known` leaves out."""
        super().__init__(floats.device, torch.float32)
        self._known = known
        self._floats = floats
        self._limit_pairs = limit_pairs

    def for_layer(self, name: str) -> Ops:
        return _LayerOps(self._known[name], self._limit_pairs) if name in self._known else self._floats

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._floats.dtype != torch.bfloat16:
            return self._floats.attend(query, key, value)
        # Two plain products run in oneDNN, in under half the time of torch's fused attention.
        query, key, value = (x.to(torch.bfloat16, memory_format=torch.contiguous_format) for x in (query, key, value))
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        return scores.softmax(-1) @ value


class _LayerOps(Ops):
    """Builds one 8-bit layer."""

    def __init__(self, inputs: Inputs, limit_pairs: bool) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._inputs = inputs
        self._limit_pairs = limit_pairs

    def conv(self, weight: Tensor, stride: Pair, padding: Pair) -> Layer:
        return layers.Conv(weight, torch.zeros(len(weight)), stride, padding, False, self._inputs, self._limit_pairs)

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        return layers.Conv(weight, bias, stride, padding, True, self._inputs, self._limit_pairs)

    def linear(self, weight: Tensor, bias: Tensor) -> Layer:
        return layers.Linear(weight, bias, self._inputs, self._limit_pairs)

    def linear_gelu(self, weight: Tensor, bias: Tensor) -> Layer:
        linear = self.linear(weight, bias)
        # The exact GELU is four times faster than the tanh form here, and within 0.0005 of it.
        return lambda x: F.gelu(linear(x))
