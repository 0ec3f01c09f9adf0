"""Runs a model's convolutions, linear layers and attention on oneDNN, with the weights packed once."""

from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from pipeline.networks.ops.onednn import packed_conv, packed_linear
from pipeline.networks.ops.plain import Layer, Ops
from pipeline.networks.timm_models.tracing import norms_after_convs

FUSED_ACTIVATIONS = {nn.Identity: "none", nn.ReLU: "relu", nn.SiLU: "swish", nn.Hardswish: "hardswish"}


def pack_layers(model: Any, ops: Ops, side: int) -> None:
    """Replace the `forward` of the model's layers. Subclasses of torch's compute something else, so they are left."""
    norms = norms_after_convs(model, side)
    for module in model.modules():
        if type(module) is nn.Linear:
            _replace_forward(module, packed_linear(*_put(ops, module.weight, module.bias)))
        elif type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
            _pack_conv(module, norms.get(module), ops)
        elif hasattr(module, "fused_attn") and ops.dtype == torch.bfloat16:
            module.fused_attn = False  # two plain products in oneDNN are faster than torch's fused attention


def _pack_conv(conv: Any, norm: Any | None, ops: Ops) -> None:
    """The convolution takes over the work of the batch norm after it, and of that norm's activation if it can."""
    weight, bias = conv.weight, conv.bias
    fused_activation = "none"
    if norm is not None:
        statistics = (norm.running_mean, norm.running_var, norm.eps)
        weight, bias = fuse_conv_bn_weights(weight, bias, *statistics, norm.weight, norm.bias)
        activation = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
        if type(activation) in FUSED_ACTIVATIONS:
            fused_activation = FUSED_ACTIVATIONS[type(activation)]
            activation = nn.Identity()
        _replace_forward(norm, activation.forward)

    # The first and the depthwise ones are little of the work, and in bfloat16 they spoil dark pictures.
    needs_float32 = conv.in_channels in (3, conv.groups)
    weight, bias = _put(ops.precise if needs_float32 else ops, weight, bias)
    layer = packed_conv(weight, bias, conv.stride, conv.padding, fused_activation, conv.dilation, conv.groups)
    _replace_forward(conv, layer)


def _replace_forward(module: Any, layer: Layer) -> None:
    module.forward = layer


def _put(ops: Ops, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return ops.put(weight), None if bias is None else ops.put(bias)
