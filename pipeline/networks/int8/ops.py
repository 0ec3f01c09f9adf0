"""The operations that put a calibrated network's layers in 8 bits."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.networks.int8 import calibration, layers
from pipeline.networks.int8.calibration import Calibration, InputStatistics
from pipeline.networks.int8.convolution import sums_saturate
from pipeline.networks.ops.onednn import OneDnnOps
from pipeline.networks.ops.plain import Layer, Ops, Pair


class Int8Ops(OneDnnOps):
    """Uses 8 bits for the weights that have a calibration. Any others run as they do with `OneDnnOps`."""

    name = "oneDNN int8"

    def __init__(self, device: torch.device, dtype: torch.dtype, folder: Path = calibration.FOLDER) -> None:
        """`dtype` is that of the layers that stay in float."""
        super().__init__(device, dtype)
        self._folder = folder

    @property
    def precision(self) -> str:
        return f"int8 and {super().precision}"

    def for_weights(self, weights_hash: str) -> Ops | None:
        statistics = calibration.load(weights_hash, self._folder)
        if not statistics:
            return None
        return CalibratedOps(statistics, OneDnnOps(self.device, self.dtype), sums_saturate())


class CalibratedOps(OneDnnOps):
    """Builds one calibrated network. What lies between its layers, such as norms and residual sums, is in float32."""

    def __init__(self, statistics: Calibration, floats: Ops, limit_pairs: bool) -> None:
        """`floats` builds the layers that have no statistics."""
        super().__init__(floats.device, torch.float32)
        self._statistics = statistics
        self._floats = floats
        self._limit_pairs = limit_pairs

    def for_layer(self, name: str) -> Ops:
        if name not in self._statistics:
            return self._floats
        return _LayerOps(self._statistics[name], self._floats.dtype, self._limit_pairs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._floats.dtype != torch.bfloat16:
            return self._floats.attend(query, key, value)
        # Two plain products run in oneDNN, in under half the time of torch's fused attention.
        query, key, value = (x.to(torch.bfloat16, memory_format=torch.contiguous_format) for x in (query, key, value))
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        return scores.softmax(-1) @ value


class _LayerOps(Ops):
    """Builds one 8-bit layer. `float_dtype` is for the floating-point steps before and after its product."""

    def __init__(self, inputs: InputStatistics, float_dtype: torch.dtype, limit_pairs: bool) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._float_dtype = float_dtype
        self._inputs = inputs
        self._limit_pairs = limit_pairs

    def conv(self, weight: Tensor, stride: Pair, padding: Pair) -> Layer:
        bias = torch.zeros(len(weight))
        return layers.Conv(weight, bias, stride, padding, False, self._inputs, self._limit_pairs)

    def conv_relu(self, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
        return layers.Conv(weight, bias, stride, padding, True, self._inputs, self._limit_pairs)

    def linear(self, weight: Tensor, bias: Tensor) -> Layer:
        return layers.Linear(weight, bias, self._inputs, self._limit_pairs, self._float_dtype)

    def linear_gelu(self, weight: Tensor, bias: Tensor) -> Layer:
        linear = self.linear(weight, bias)
        # The exact GELU is four times faster than the tanh form here, and within 0.0005 of it.
        return lambda x: F.gelu(linear(x).to(self._float_dtype))
