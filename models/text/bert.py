"""A frozen BERT's forward pass, without the seconds of importing transformers.

Shapes: B texts, T tokens, H heads, d dimensions of a head.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from models.tensors import MASKED
from pipeline.networks.device import has_bfloat16

Layer = Callable[[Tensor], Tensor]
PARTS = ("query", "key", "value")


class Bert:
    """A BERT encoder for inference, built from its published tensors."""

    def __init__(self, config: dict[str, Any], weights: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self.tensors = {name.removeprefix("bert."): value for name, value in load_file(weights).items()}
        # In bfloat16 on a CPU, packed weights and attention as two plain products beat torch's usual kernels.
        self.is_cpu_bfloat16 = device.type == "cpu" and dtype == torch.bfloat16 and has_bfloat16(device)
        self.tables = {
            name: self.tensors[f"embeddings.{name}_embeddings.weight"].to(device)
            for name in ("word", "position", "token_type")
        }
        self.norm = self._norm("embeddings")
        self.layers = [self._layer(f"encoder.layer.{number}") for number in range(config["num_hidden_layers"])]

    def __call__(self, ids: Tensor, mask: Tensor | None, layers: int | None) -> Tensor:
        """Token states after `layers` layers, from ids (B, T) and a mask (B, 1, 1, T) that is false for padding."""
        x = self.tables["word"][ids] + (self.tables["position"][: ids.shape[1]] + self.tables["token_type"][0])
        x = self.norm(x.to(self.dtype))
        for layer in self.layers[:layers]:
            x = layer(x, mask)
        return x

    def _layer(self, name: str) -> Callable[[Tensor, Tensor | None], Tensor]:
        project = self._linear(*(f"{name}.attention.self.{part}" for part in PARTS))
        attention_output = self._linear(f"{name}.attention.output.dense")
        attention_norm = self._norm(f"{name}.attention.output")
        intermediate = self._linear(f"{name}.intermediate.dense")
        output = self._linear(f"{name}.output.dense")
        output_norm = self._norm(f"{name}.output")

        def layer(x: Tensor, mask: Tensor | None) -> Tensor:
            attended = self._attend(project(x), mask)
            x = attention_norm(attention_output(attended).add_(x))
            hidden = F.gelu(intermediate(x))
            return output_norm(output(hidden).add_(x))

        return layer

    def _attend(self, projected: Tensor, mask: Tensor | None) -> Tensor:
        parts = projected.unflatten(-1, (len(PARTS), self.config["num_attention_heads"], -1)).permute(2, 0, 3, 1, 4)
        if self.is_cpu_bfloat16:
            q, k, v = parts.contiguous()  # (B, H, T, d)
            scores = q.mul_(q.shape[-1] ** -0.5) @ k.mT
            if mask is not None:
                scores += (~mask * MASKED).to(self.dtype)
            mixed = scores.softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(parts[0], parts[1], parts[2], mask)
        return mixed.transpose(1, 2).flatten(2)

    def _linear(self, *names: str) -> Layer:
        """These layers side by side, as one product."""
        weight = torch.cat([self._get(f"{name}.weight") for name in names])
        bias = torch.cat([self._get(f"{name}.bias") for name in names])
        if not self.is_cpu_bfloat16:
            return partial(F.linear, weight=weight, bias=bias)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")

    def _norm(self, name: str) -> Layer:
        weight, bias = self._get(f"{name}.LayerNorm.weight"), self._get(f"{name}.LayerNorm.bias")
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, self.config["layer_norm_eps"])

    def _get(self, name: str) -> Tensor:
        return self.tensors[name].to(self.device, self.dtype)
