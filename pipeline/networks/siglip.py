"""SigLIP's vision tower, and the transformer that it shares with the text tower.

Shapes: N pictures or texts, T tokens, D width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.networks.cnn import Network
from pipeline.networks.ops import Layer, Ops
from pipeline.networks.weights import Weights

HEAD_WIDTH = 64
EPS = 1e-6
Affine = tuple[Tensor, Tensor]


def _published(weights: Weights, name: str) -> Affine:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def affine(weights: Weights, ops: Ops, name: str) -> Affine:
    """The weight and bias of a layer, on the device."""
    weight, bias = _published(weights, name)
    return ops.put(weight), ops.put(bias)


def _linear(weights: Weights, ops: Ops, name: str) -> Layer:
    return ops.for_layer(name).linear(*_published(weights, name))


def _query_key_value(weights: Weights, ops: Ops, name: str) -> Layer:
    """The three projections side by side, as one layer."""
    matrices, biases = zip(*(_published(weights, f"{name}.{part}_proj") for part in "qkv"), strict=True)
    return ops.for_layer(f"{name}.qkv").linear(torch.cat(matrices), torch.cat(biases))


def _attend(ops: Ops, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    heads = (x.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for x in (query, key, value))  # N, heads, T, 64
    return ops.attend(*heads).transpose(1, 2).flatten(2)


def _mlp(weights: Weights, ops: Ops, name: str) -> Layer:
    up = ops.for_layer(f"{name}.fc1").linear_gelu(*_published(weights, f"{name}.fc1"))
    down = _linear(weights, ops, f"{name}.fc2")
    return lambda x: down(up(x))


class Encoder:
    """A tower from its position embeddings to its final norm."""

    def __init__(self, weights: Weights, ops: Ops, tower: str, final_norm: str) -> None:
        self.ops = ops
        self.positions = ops.put(weights[f"{tower}.embeddings.position_embedding.weight"])
        self.final_norm = affine(weights, ops, f"{tower}.{final_norm}")
        depth = weights.count(f"{tower}.encoder.layers.{{}}.layer_norm1.weight")
        self.layers = [
            (
                affine(weights, ops, f"{name}.layer_norm1"),
                _query_key_value(weights, ops, f"{name}.self_attn"),
                _linear(weights, ops, f"{name}.self_attn.out_proj"),
                affine(weights, ops, f"{name}.layer_norm2"),
                _mlp(weights, ops, f"{name}.mlp"),
            )
            for name in (f"{tower}.encoder.layers.{number}" for number in range(depth))
        ]

    def __call__(self, tokens: Tensor) -> Tensor:
        """(N, T, D) -> (N, T, D). `tokens` becomes the residual stream, so it is overwritten."""
        update = self.positions
        for norm1, qkv, out, norm2, mlp in self.layers:
            x = self.ops.add_norm(tokens, update, *norm1, EPS)
            update = out(_attend(self.ops, *qkv(x).chunk(3, dim=-1)))
            update = mlp(self.ops.add_norm(tokens, update, *norm2, EPS))
        return self.ops.add_norm(tokens, update, *self.final_norm, EPS)


def siglip(weights: Weights, ops: Ops) -> Network:
    """Pictures to unit-length embeddings."""
    kernel = weights["vision_model.embeddings.patch_embedding.weight"]
    width, patch = len(kernel), kernel.shape[-1]
    embed = ops.linear(kernel.permute(0, 2, 3, 1).flatten(1), weights["vision_model.embeddings.patch_embedding.bias"])
    encoder = Encoder(weights, ops, "vision_model", "post_layernorm")

    head = "vision_model.head"
    in_weight, in_bias = weights[f"{head}.attention.in_proj_weight"], weights[f"{head}.attention.in_proj_bias"]
    probe = ops.put(F.linear(weights[f"{head}.probe"], in_weight[:width], in_bias[:width]))  # 1, 1, D
    key_value = ops.for_layer(f"{head}.attention.kv").linear(in_weight[width:], in_bias[width:])
    out = _linear(weights, ops, f"{head}.attention.out_proj")
    norm = affine(weights, ops, f"{head}.layernorm")
    mlp = _mlp(weights, ops, f"{head}.mlp")

    def network(x: Tensor) -> Tensor:
        patches = (
            x[:, :3].to(ops.dtype).unfold(2, patch, patch).unfold(3, patch, patch)
        )  # N, 3, rows, columns, patch, patch
        tokens = encoder(embed(patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)))
        pooled = out(_attend(ops, probe.repeat(len(x), 1, 1), *key_value(tokens).chunk(2, dim=-1)))
        pooled = pooled + mlp(F.layer_norm(pooled, (width,), *norm, EPS))
        return F.normalize(pooled[:, 0].float(), dim=-1)

    return network
