"""Triton kernels for the two operations that torch's own leave well short of memory speed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_PIXELS = 32  # of the output, for each program of `_max_pool`
BLOCK_CHANNELS = 64


@triton.jit(do_not_specialize=["count", "side", "out_side"])  # so that it compiles once for all layers
def _max_pool(
    x: tl.tensor,
    out: tl.tensor,
    count: int,
    side: int,
    out_side: int,
    channels: int,
    SIZE: tl.constexpr,
    PADDING: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[None, :]
    in_bounds = (pixel < count) & (channel < channels)
    image = pixel // (out_side * out_side)
    top = pixel // out_side % out_side * 2
    left = pixel % out_side * 2
    best = tl.full((PIXELS, DEPTH), float("-inf"), tl.float32)
    for down in tl.static_range(SIZE):
        for across in tl.static_range(SIZE):
            row = top + down - PADDING
            column = left + across - PADDING
            inside = in_bounds & (row >= 0) & (row < side) & (column >= 0) & (column < side)
            offset = ((image * side + row) * side + column).to(tl.int64) * channels + channel
            value = tl.load(x + offset, inside, float("-inf")).to(tl.float32)
            best = tl.maximum(best, value, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + pixel.to(tl.int64) * channels + channel, best, in_bounds)


def max_pool(x: Tensor, size: int, padding: int) -> Tensor:
    """Max pooling with a stride of 2, over square channels-last maps."""
    images, channels, side, _ = x.shape
    out_side = (side + 2 * padding - size) // 2 + 1
    out = x.new_empty(images, out_side, out_side, channels)
    count = images * out_side * out_side
    grid = (triton.cdiv(count, BLOCK_PIXELS), triton.cdiv(channels, BLOCK_CHANNELS))
    pixels = x.permute(0, 2, 3, 1).contiguous()
    _max_pool[grid](pixels, out, count, side, out_side, channels, size, padding, BLOCK_PIXELS, BLOCK_CHANNELS)
    return out.permute(0, 3, 1, 2)


@triton.jit
def _add_norm(
    total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    in_bounds = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    summed = tl.load(total + offset, in_bounds, 0.0).to(tl.float32) + tl.load(x + offset, in_bounds, 0.0).to(tl.float32)
    tl.store(total + offset, summed, in_bounds)
    centred = tl.where(in_bounds, summed - tl.sum(summed) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + offset, normed * tl.load(weight + column, in_bounds) + tl.load(bias + column, in_bounds), in_bounds)


def add_norm(total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Add x to `total` in place, and return the layer norm of the sum. Each program takes one token."""
    out = torch.empty_like(total)
    width = len(weight)
    x = x.expand_as(total).contiguous()
    grid = (total.numel() // width,)
    _add_norm[grid](total, x, weight, bias, out, eps, width, triton.next_power_of_2(width), num_warps=2)
    return out
