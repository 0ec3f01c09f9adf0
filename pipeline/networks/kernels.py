"""Triton kernels for the two operations that torch's own leave well short of memory speed."""

import torch
import triton
import triton.language as tl
from torch import Tensor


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
    live = (pixel < count) & (channel < channels)
    image, top, left = pixel // (out_side * out_side), pixel // out_side % out_side * 2, pixel % out_side * 2
    best = tl.full((PIXELS, DEPTH), float("-inf"), tl.float32)
    for down in tl.static_range(SIZE):
        for across in tl.static_range(SIZE):
            row, column = top + down - PADDING, left + across - PADDING
            inside = live & (row >= 0) & (row < side) & (column >= 0) & (column < side)
            at = ((image * side + row) * side + column).to(tl.int64) * channels + channel
            value = tl.load(x + at, inside, float("-inf")).to(tl.float32)
            best = tl.maximum(best, value, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + pixel.to(tl.int64) * channels + channel, best, live)


def max_pool(x: Tensor, size: int, padding: int) -> Tensor:
    """Stride 2, over square channels-last maps."""
    images, channels, side, _ = x.shape
    out_side = (side + 2 * padding - size) // 2 + 1
    out = x.new_empty(images, out_side, out_side, channels)
    count = images * out_side * out_side
    grid = (triton.cdiv(count, 32), triton.cdiv(channels, 64))
    _max_pool[grid](x.permute(0, 2, 3, 1).contiguous(), out, count, side, out_side, channels, size, padding, 32, 64)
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
    live, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    summed = tl.load(total + at, live, 0.0).to(tl.float32) + tl.load(x + at, live, 0.0).to(tl.float32)
    tl.store(total + at, summed, live)
    centred = tl.where(live, summed - tl.sum(summed) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + at, normed * tl.load(weight + column, live) + tl.load(bias + column, live), live)


def add_norm(total: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out, width = torch.empty_like(total), len(weight)
    x = x.expand_as(total).contiguous()
    _add_norm[(total.numel() // width,)](
        total, x, weight, bias, out, eps, width, triton.next_power_of_2(width), num_warps=2
    )
    return out
