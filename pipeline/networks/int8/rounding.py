"""Floats to 8-bit integers: weights once, and activations for every picture."""

import torch
from torch import Tensor

# Without VNNI, a CPU adds the products of two neighbouring input channels in 16 bits, where they saturate beyond
# 32,767. Inputs reach 255, so the two weights may add up to 128. Rounding them can add 2.
PAIR_LIMIT = 126
SNAKE = (0, 1, 2, 5, 4, 3, 6, 7, 8)  # a path through a 3x3 kernel, from neighbour to neighbour
CARRIED = 0.8  # the share of a rounding error that the next weight on that path makes up for
TINY = 1e-20  # keeps a step above zero


def round_weights(weight: Tensor, limit_pairs: bool) -> tuple[Tensor, Tensor]:
    """(outputs, inputs, height, width) as whole numbers, and the size of one step for each output."""
    steps = largest(weight.flatten(1)) / 127
    if limit_pairs:
        pairs = weight[:, 0::2] + weight[:, 1::2]
        steps = torch.maximum(steps, largest(pairs.flatten(1)) / PAIR_LIMIT)
    steps = steps.clamp_min(TINY)
    whole = weight / steps[:, None, None, None]
    if weight.shape[2:] != (3, 3):
        return whole.round_(), steps

    # Neighbouring pixels are alike, so errors of opposite sign on neighbouring weights nearly cancel.
    taps = whole.flatten(2).permute(2, 0, 1).contiguous()
    error = torch.zeros(())
    for tap in SNAKE:
        wanted = taps[tap] + CARRIED * error
        taps[tap] = wanted.round().clamp_(-127, 127)
        error = wanted - taps[tap]
    return taps.permute(1, 2, 0).reshape(weight.shape), steps


def largest(rows: Tensor) -> Tensor:
    """The largest magnitude in each row. `abs` would copy them all."""
    return torch.maximum(rows.amax(1), -rows.amin(1))


def to_bytes(x: Tensor, gain: Tensor, zero: int = 0) -> Tensor:
    """round(x * gain) + zero as uint8. The caller's gain must keep that within 0 to 255.

    From 2**23 on, float32 holds only whole numbers, and holds them in its lowest bits. So one addition does the
    rounding, several times faster than `round` and torch's conversion from float.
    """
    per_channel = (x.shape[1], *[1] * (x.dim() - 2))  # with one number for all, torch would not vectorise the sum
    offset = torch.full(per_channel, 2.0**23 + zero)
    return torch.addcmul(offset, x, gain).view(torch.int32).to(torch.uint8)
