"""Builds SigLIP's vision tower, and the transformer that it shares with the text tower.

Shapes: N pictures or texts, T tokens, D width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.networks.ops.plain import Layer, Network, Ops
from pipeline.networks.weights import Weights

HEAD_WIDTH = 64
EPS = 1e-6
WeightAndBias = tuple[Tensor, Tensor]


def siglip(weights: Weights, ops: Ops) -> Network:
    """A network from pictures to unit-length embeddings."""
    embed_patches = _patch_embedding(weights, ops, "vision_model.embeddings.patch_embedding")
    encoder = Encoder(weights, ops, "vision_model", "post_layernorm")
    pool = _attention_pool(weights, ops, "vision_model.head")

    def network(x: Tensor) -> Tensor:
        tokens = encoder(embed_patches(x))
        return F.normalize(pool(tokens).float(), dim=-1)

    return network


class _Block(NamedTuple):
    """The parts of one transformer layer, in the order that they run."""

    attention_norm: WeightAndBias
    query_key_value: Layer
    attention_output: Layer
    mlp_norm: WeightAndBias
    mlp: Layer


class Encoder:
    """The transformer of either tower, from its position embeddings to its final norm."""

    def __init__(self, weights: Weights, ops: Ops, tower: str, final_norm: str) -> None:
        self._ops = ops
        self._positions = ops.put(weights[f"{tower}.embeddings.position_embedding.weight"])
        self._final_norm = on_device(weights, ops, f"{tower}.{final_norm}")
        depth = weights.count(f"{tower}.encoder.layers.{{}}.layer_norm1.weight")
        self._blocks = [_block(weights, ops, f"{tower}.encoder.layers.{number}") for number in range(depth)]

    def __call__(self, tokens: Tensor) -> Tensor:
        """(N, T, D) -> (N, T, D). `tokens` becomes the residual stream, so it is overwritten."""
        ops = self._ops
        update = self._positions  # each update is added to `tokens` by the norm that follows it
        for block in self._blocks:
            normed = ops.add_norm(tokens, update, *block.attention_norm, EPS)
            query, key, value = block.query_key_value(normed).chunk(3, dim=-1)
            update = block.attention_output(_attend(ops, query, key, value))
            normed = ops.add_norm(tokens, update, *block.mlp_norm, EPS)
            update = block.mlp(normed)
        return ops.add_norm(tokens, update, *self._final_norm, EPS)


def on_device(weights: Weights, ops: Ops, name: str) -> WeightAndBias:
    weight, bias = weights.weight_and_bias(name)
    return ops.put(weight), ops.put(bias)


def _patch_embedding(weights: Weights, ops: Ops, name: str) -> Layer:
    """(N, channels, height, width) -> (N, T, D). The patches do not overlap, so one linear layer does it."""
    kernel, bias = weights.weight_and_bias(name)
    side = kernel.shape[-1]
    linear = ops.linear(kernel.permute(0, 2, 3, 1).flatten(1), bias)

    def layer(x: Tensor) -> Tensor:
        pixels = x[:, :3].to(ops.dtype)
        patches = pixels.unfold(2, side, side).unfold(3, side, side)  # N, 3, rows, columns, side, side
        patches = patches.permute(0, 2, 3, 4, 5, 1).flatten(3)  # N, rows, columns, side * side * 3
        return linear(patches.flatten(1, 2))

    return layer


def _attention_pool(weights: Weights, ops: Ops, name: str) -> Layer:
    """(N, T, D) -> (N, D): one learned query attends to all tokens."""
    in_weight = weights[f"{name}.attention.in_proj_weight"]  # the query's rows, then the key's and the value's
    in_bias = weights[f"{name}.attention.in_proj_bias"]
    width = in_weight.shape[1]
    query = ops.put(F.linear(weights[f"{name}.probe"], in_weight[:width], in_bias[:width]))  # 1, 1, D
    key_value = ops.for_layer(f"{name}.attention.kv").linear(in_weight[width:], in_bias[width:])
    output = _linear(weights, ops, f"{name}.attention.out_proj")
    norm = on_device(weights, ops, f"{name}.layernorm")
    mlp = _mlp(weights, ops, f"{name}.mlp")

    def layer(tokens: Tensor) -> Tensor:
        key, value = key_value(tokens).chunk(2, dim=-1)
        pooled = output(_attend(ops, query.repeat(len(tokens), 1, 1), key, value))
        pooled = pooled + mlp(F.layer_norm(pooled, (width,), *norm, EPS))
        return pooled[:, 0]

    return layer


def _block(weights: Weights, ops: Ops, name: str) -> _Block:
    return _Block(
        attention_norm=on_device(weights, ops, f"{name}.layer_norm1"),
        query_key_value=_query_key_value(weights, ops, f"{name}.self_attn"),
        attention_output=_linear(weights, ops, f"{name}.self_attn.out_proj"),
        mlp_norm=on_device(weights, ops, f"{name}.layer_norm2"),
        mlp=_mlp(weights, ops, f"{name}.mlp"),
    )


def _query_key_value(weights: Weights, ops: Ops, name: str) -> Layer:
    """The three projections side by side, as one layer."""
    weight = torch.cat([weights[f"{name}.{part}_proj.weight"] for part in "qkv"])
    bias = torch.cat([weights[f"{name}.{part}_proj.bias"] for part in "qkv"])
    return ops.for_layer(f"{name}.qkv").linear(weight, bias)


def _mlp(weights: Weights, ops: Ops, name: str) -> Layer:
    up = ops.for_layer(f"{name}.fc1").linear_gelu(*weights.weight_and_bias(f"{name}.fc1"))
    down = _linear(weights, ops, f"{name}.fc2")
    return lambda x: down(up(x))


def _linear(weights: Weights, ops: Ops, name: str) -> Layer:
    return ops.for_layer(name).linear(*weights.weight_and_bias(name))


def _attend(ops: Ops, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Multi-head attention, from and to (N, T, D)."""
    heads = ops.attend(_split_heads(query), _split_heads(key), _split_heads(value))
    return heads.transpose(1, 2).flatten(2)


def _split_heads(x: Tensor) -> Tensor:
    """(N, T, D) -> (N, heads, T, HEAD_WIDTH)"""
    return x.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
