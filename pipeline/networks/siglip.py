"""SigLIP's vision tower, and the transformer that it shares with the text tower.

Shapes: N pictures or texts, T tokens, D width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.networks.cnn import Network
from pipeline.networks.ops import Ops
from pipeline.networks.weights import Weights

HEAD_WIDTH = 64
EPS = 1e-6
Affine = tuple[Tensor, Tensor]


def affine(weights: Weights, ops: Ops, *names: str) -> Affine:
    """The weight and bias of a layer, or of several side by side."""
    parts = ([ops.put(weights[f"{name}.{part}"]) for name in names] for part in ("weight", "bias"))
    weight, bias = (torch.cat(tensors) if len(names) > 1 else tensors[0] for tensors in parts)
    return weight, bias


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    heads = (x.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for x in (query, key, value))  # N, heads, T, 64
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


class _Mlp:
    def __init__(self, weights: Weights, ops: Ops, name: str) -> None:
        self.ops, self.up, self.down = ops, affine(weights, ops, f"{name}.fc1"), affine(weights, ops, f"{name}.fc2")

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(self.ops.linear_gelu(x, *self.up), *self.down)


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
                affine(weights, ops, *(f"{name}.self_attn.{part}_proj" for part in "qkv")),
                affine(weights, ops, f"{name}.self_attn.out_proj"),
                affine(weights, ops, f"{name}.layer_norm2"),
                _Mlp(weights, ops, f"{name}.mlp"),
            )
            for name in (f"{tower}.encoder.layers.{number}" for number in range(depth))
        ]

    def __call__(self, tokens: Tensor) -> Tensor:
        """(N, T, D) -> (N, T, D). `tokens` becomes the residual stream, so it is overwritten."""
        update = self.positions
        for norm1, qkv, out, norm2, mlp in self.layers:
            x = self.ops.add_norm(tokens, update, *norm1, EPS)
            update = F.linear(_attend(*F.linear(x, *qkv).chunk(3, dim=-1)), *out)
            update = mlp(self.ops.add_norm(tokens, update, *norm2, EPS))
        return self.ops.add_norm(tokens, update, *self.final_norm, EPS)


def siglip(weights: Weights, ops: Ops) -> Network:
    """Pictures to unit-length embeddings."""
    kernel = weights["vision_model.embeddings.patch_embedding.weight"]
    width, patch = len(kernel), kernel.shape[-1]
    embed = (
        ops.put(kernel.permute(0, 2, 3, 1).flatten(1)),
        ops.put(weights["vision_model.embeddings.patch_embedding.bias"]),
    )
    encoder = Encoder(weights, ops, "vision_model", "post_layernorm")

    head = "vision_model.head"
    in_weight, in_bias = weights[f"{head}.attention.in_proj_weight"], weights[f"{head}.attention.in_proj_bias"]
    probe = ops.put(F.linear(weights[f"{head}.probe"], in_weight[:width], in_bias[:width]))  # 1, 1, D
    key_value = ops.put(in_weight[width:]), ops.put(in_bias[width:])
    out, norm = affine(weights, ops, f"{head}.attention.out_proj"), affine(weights, ops, f"{head}.layernorm")
    mlp = _Mlp(weights, ops, f"{head}.mlp")

    def network(x: Tensor) -> Tensor:
        patches = (
            x[:, :3].to(ops.dtype).unfold(2, patch, patch).unfold(3, patch, patch)
        )  # N, 3, rows, columns, patch, patch
        tokens = encoder(F.linear(patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2), *embed))
        pooled = F.linear(_attend(probe.repeat(len(x), 1, 1), *F.linear(tokens, *key_value).chunk(2, dim=-1)), *out)
        pooled = pooled + mlp(F.layer_norm(pooled, (width,), *norm, EPS))
        return F.normalize(pooled[:, 0].float(), dim=-1)

    return network
