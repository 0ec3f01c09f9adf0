"""VGG16, the ResNets and Inception v3, up to their last feature map, with batch norms folded in."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.networks.ops import Layer, Ops, Pair
from pipeline.networks.weights import Weights

Network = Callable[[Tensor], Tensor]  # normalised pictures (n, C, H, W) -> features, channels last


def _folded(weights: Weights, conv: str, norm: str, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    gain = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + eps).rsqrt()
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
    return weights[f"{conv}.weight"] * gain[:, None, None, None], bias


def _early(ops: Ops, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair, last: bool = True) -> Layer:
    """One of a network's first layers. The `last` of them hands over to the working precision."""
    if weight.shape[1] == 3:
        weight = F.pad(weight, (0, 0, 0, 0, 0, ops.input_channels - 3))
    layer = ops.precise.conv_relu(weight, bias, stride, padding)
    return (lambda x: layer(x).to(ops.dtype)) if last else layer


def _same(ops: Ops, weight: Tensor, bias: Tensor, stride: int = 1) -> Layer:
    padding = weight.shape[-1] // 2
    make = partial(_early, ops) if weight.shape[1] == 3 else ops.conv_relu
    return make(weight, bias, (stride, stride), (padding, padding))


def _in_turn(layers: list[Layer]) -> Network:
    def network(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x.permute(0, 2, 3, 1)

    return network


def vgg16(weights: Weights, ops: Ops) -> Network:
    layers: list[Layer] = []
    for stage in ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)):
        for name in (f"features.{number}" for number in stage):
            layers.append(_same(ops.for_layer(name), weights[f"{name}.weight"], weights[f"{name}.bias"]))
        layers.append(partial(ops.max_pool, size=2, padding=0))
    return _in_turn(layers)


def _residual_block(weights: Weights, ops: Ops, name: str, stride: int) -> Layer:
    depth = 3 if f"{name}.conv3.weight" in weights else 2
    *inner, (last_weight, last_bias) = (
        _folded(weights, f"{name}.conv{n}", f"{name}.bn{n}") for n in range(1, depth + 1)
    )
    project = None
    if f"{name}.downsample.0.weight" in weights:
        weight, bias = _folded(weights, f"{name}.downsample.0", f"{name}.downsample.1")
        project = ops.for_layer(f"{name}.downsample").conv(weight, (stride, stride), (0, 0))
        last_bias = last_bias + bias
    layers = [
        _same(ops.for_layer(f"{name}.conv{number}"), weight, bias, stride if weight.shape[-1] == 3 else 1)
        for number, (weight, bias) in enumerate(inner, 1)
    ]
    last = _same(ops.for_layer(f"{name}.conv{depth}"), last_weight, last_bias)

    def block(x: Tensor) -> Tensor:
        shortcut = x if project is None else project(x)
        for layer in layers:
            x = layer(x)
        return last(x, shortcut)

    return block


def resnet(weights: Weights, ops: Ops) -> Network:
    """Any depth: the tensors' names tell the structure."""
    layers = [_same(ops, *_folded(weights, "conv1", "bn1"), stride=2)]
    layers.append(partial(ops.max_pool, size=3, padding=1))
    for stage in range(1, 5):
        for block in range(weights.count(f"layer{stage}.{{}}.conv1.weight")):
            stride = 2 if stage > 1 and block == 0 else 1
            layers.append(_residual_block(weights, ops, f"layer{stage}.{block}", stride))
    return _in_turn(layers)


class _Fused(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.forward = layer


def inception(weights: Weights, ops: Ops) -> Network:
    """torchvision's structure, with each convolution, norm and ReLU replaced by one fused layer."""
    from torchvision.models.inception import BasicConv2d, Inception3

    with torch.device("meta"):
        model = Inception3(aux_logits=False, transform_input=False, init_weights=False).eval()
    for name, unit in list(model.named_modules()):
        if isinstance(unit, BasicConv2d):
            weight, bias = _folded(weights, f"{name}.conv", f"{name}.bn", unit.bn.eps)
            early = name.startswith(("Conv2d_1", "Conv2d_2"))
            make = partial(_early, ops, last=name == "Conv2d_2b_3x3") if early else ops.conv_relu
            layer = make(weight, bias, unit.conv.stride, unit.conv.padding)
            model.set_submodule(name, _Fused(layer))
    model.fc = nn.Identity()
    return model
