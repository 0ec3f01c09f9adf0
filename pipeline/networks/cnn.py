"""Builds the VGGs, the ResNets and Inception v3 without their classifiers, with batch norms folded in."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.networks.ops.plain import Layer, Network, Ops, Pair
from pipeline.networks.weights import Weights

RGB = 3  # input channels of a network's first convolution
VGG_STAGES = 5
RESNET_STAGES = 4


def vgg(weights: Weights, ops: Ops) -> Network:
    """A VGG of any depth without batch norms. Its tensors are numbered as its layers, ReLUs and pools included."""
    layers: list[Layer] = []
    number = 0
    for _ in range(VGG_STAGES):
        while True:
            name = f"features.{number}"
            layers.append(padded_conv_relu(ops.for_layer(name), *weights.weight_and_bias(name)))
            number += 2  # the convolution and its ReLU
            if f"features.{number}.weight" not in weights:
                break
        layers.append(partial(ops.max_pool, size=2, padding=0))
        number += 1
    return sequential(layers)


def resnet(weights: Weights, ops: Ops) -> Network:
    """A ResNet of any depth and width. The tensors' names tell the structure."""
    stem = padded_conv_relu(ops, *fold_batch_norm(weights, "conv1", "bn1"), stride=2)
    layers: list[Layer] = [stem, partial(ops.max_pool, size=3, padding=1)]
    for stage in range(1, RESNET_STAGES + 1):
        for block in range(weights.count(f"layer{stage}.{{}}.conv1.weight")):
            stride = 2 if stage > 1 and block == 0 else 1
            layers.append(_residual_block(weights, ops, f"layer{stage}.{block}", stride))
    return sequential(layers)


def _residual_block(weights: Weights, ops: Ops, name: str, stride: int) -> Layer:
    depth = 3 if f"{name}.conv3.weight" in weights else 2
    inner_layers = []
    for number in range(1, depth):
        conv = f"{name}.conv{number}"
        weight, bias = fold_batch_norm(weights, conv, f"{name}.bn{number}")
        is_3x3 = weight.shape[-1] == 3
        inner_layers.append(padded_conv_relu(ops.for_layer(conv), weight, bias, stride if is_3x3 else 1))

    last_weight, last_bias = fold_batch_norm(weights, f"{name}.conv{depth}", f"{name}.bn{depth}")
    downsample = None
    if f"{name}.downsample.0.weight" in weights:
        weight, bias = fold_batch_norm(weights, f"{name}.downsample.0", f"{name}.downsample.1")
        downsample = ops.for_layer(f"{name}.downsample").conv(weight, (stride, stride), (0, 0))
        last_bias = last_bias + bias  # the two outputs are added, so one bias serves both
    last_layer = padded_conv_relu(ops.for_layer(f"{name}.conv{depth}"), last_weight, last_bias)

    def block(x: Tensor) -> Tensor:
        shortcut = x if downsample is None else downsample(x)
        for layer in inner_layers:
            x = layer(x)
        return last_layer(x, shortcut)

    return block


def inception(weights: Weights, ops: Ops) -> Network:
    """torchvision's structure, with each convolution, norm and ReLU replaced by one fused layer."""
    from torchvision.models.inception import BasicConv2d, Inception3

    with torch.device("meta"):
        model = Inception3(aux_logits=False, transform_input=False, init_weights=False).eval()
    for name, unit in list(model.named_modules()):
        if not isinstance(unit, BasicConv2d):
            continue
        weight, bias = fold_batch_norm(weights, f"{name}.conv", f"{name}.bn", unit.bn.eps)
        arguments = (weight, bias, unit.conv.stride, unit.conv.padding)
        if name in ("Conv2d_1a_3x3", "Conv2d_2a_3x3"):
            layer = _precise_conv_relu(ops, *arguments)
        elif name == "Conv2d_2b_3x3":
            layer = _with_output_in(ops.dtype, _precise_conv_relu(ops, *arguments))
        else:
            layer = ops.conv_relu(*arguments)
        model.set_submodule(name, _LayerModule(layer))
    model.fc = nn.Identity()
    return model


class _LayerModule(nn.Module):
    """Wraps a layer, so that it can replace a part of a torch model."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.forward = layer


def fold_batch_norm(weights: Weights, conv: str, norm: str, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that equals `conv` followed by `norm`."""
    gain = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + eps).rsqrt()
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
    if f"{conv}.bias" in weights:
        bias += weights[f"{conv}.bias"] * gain
    return weights[f"{conv}.weight"] * gain[:, None, None, None], bias


def padded_conv_relu(ops: Ops, weight: Tensor, bias: Tensor, stride: int = 1) -> Layer:
    """A convolution and ReLU, padded so that a stride of 1 keeps the map's size."""
    padding = weight.shape[-1] // 2
    arguments = (weight, bias, (stride, stride), (padding, padding))
    if weight.shape[1] == RGB:
        return _with_output_in(ops.dtype, _precise_conv_relu(ops, *arguments))
    return ops.conv_relu(*arguments)


def sequential(layers: list[Layer]) -> Network:
    """A network that runs the layers in order, and returns the last map with its channels last."""

    def network(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x.permute(0, 2, 3, 1)

    return network


def _precise_conv_relu(ops: Ops, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Layer:
    """One of a network's first layers, which never run in bfloat16."""
    if weight.shape[1] == RGB:
        zero_channels = ops.input_channels - RGB
        weight = F.pad(weight, (0, 0, 0, 0, 0, zero_channels))
    return ops.precise.conv_relu(weight, bias, stride, padding)


def _with_output_in(dtype: torch.dtype, layer: Layer) -> Layer:
    return lambda x: layer(x).to(dtype)
