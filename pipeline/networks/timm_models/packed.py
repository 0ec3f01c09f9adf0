"""Giving a model's convolutions, linear layers and attention to oneDNN, with the weights packed once."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.networks.ops import Layer, Ops, packed_conv, packed_linear


def pack_layers(model: Any, ops: Ops) -> None:
    """Subclasses of the two layers compute something else, so they are left alone."""
    for module in model.modules():
        if type(module) is nn.Linear:
            _replace_forward(module, packed_linear(*_weight_and_bias(module, ops)))
        elif type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
            _replace_forward(module, _conv(module, ops))
        elif hasattr(module, "fused_attn") and ops.dtype == torch.bfloat16:
            module.fused_attn = False  # two plain products in oneDNN are faster than torch's fused attention


def _replace_forward(module: Any, layer: Layer) -> None:
    module.forward = layer


def _weight_and_bias(module: Any, ops: Ops) -> tuple[Tensor, Tensor | None]:
    return ops.put(module.weight), None if module.bias is None else ops.put(module.bias)


def _conv(module: Any, ops: Ops) -> Layer:
    # The first and the depthwise ones are little of the work, and in bfloat16 they spoil dark pictures.
    is_delicate = module.in_channels in (3, module.groups)
    weight, bias = _weight_and_bias(module, ops.precise if is_delicate else ops)
    return packed_conv(weight, bias, module.stride, module.padding, "none", module.dilation, module.groups)
