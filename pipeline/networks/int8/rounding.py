"""Rounds floats to 8-bit integers: weights once, and activations for every picture.

A step is the float value of one unit of the integers.
"""

import functools

import torch
from torch import Tensor

LARGEST_SIGNED = 127
LARGEST_UNSIGNED = 255
SMALLEST_STEP = 1e-20  # so that nothing is divided by zero
# Without VNNI, a CPU adds the products of two neighbouring input channels in 16 bits, where they saturate beyond
# 32,767. Inputs reach 255, so the two weights may add up to 128. Rounding them can add 2.
PAIR_LIMIT = 126
KERNEL_PATH = (0, 1, 2, 5, 4, 3, 6, 7, 8)  # through a 3x3 kernel, from neighbour to neighbour
CARRIED_SHARE = 0.8  # of a rounding error, which the next weight on that path makes up for


def round_weights(weight: Tensor, limit_pairs: bool) -> tuple[Tensor, Tensor]:
    """Weights (outputs, inputs, height, width) as integers, and the step of each output."""
    steps = largest_magnitudes(weight.flatten(1)) / LARGEST_SIGNED
    if limit_pairs:
        pairs = weight[:, 0::2] + weight[:, 1::2]
        steps = torch.maximum(steps, largest_magnitudes(pairs.flatten(1)) / PAIR_LIMIT)
    steps = steps.clamp_min(SMALLEST_STEP)
    in_steps = weight / steps[:, None, None, None]
    integers = _round_carrying_errors(in_steps) if weight.shape[2:] == (3, 3) else in_steps.round_()
    return integers, steps


def _round_carrying_errors(kernels: Tensor) -> Tensor:
    """Neighbouring pixels are alike, so errors of opposite sign on neighbouring weights nearly cancel."""
    taps = kernels.flatten(2).permute(2, 0, 1).contiguous()  # 9, outputs, inputs
    error = torch.zeros(())
    for tap in KERNEL_PATH:
        wanted = taps[tap] + CARRIED_SHARE * error
        taps[tap] = wanted.round().clamp_(-LARGEST_SIGNED, LARGEST_SIGNED)
        error = wanted - taps[tap]
    return taps.permute(1, 2, 0).reshape(kernels.shape)


def largest_magnitudes(rows: Tensor) -> Tensor:
    """The largest absolute value in each row. `abs` would copy them all."""
    return torch.maximum(rows.amax(1), -rows.amin(1))


def to_bytes(x: Tensor, gain: Tensor, zero: int = 0, overwrite: bool = False) -> Tensor:
    """round(x * gain) + zero as uint8, for float32 x. The caller's gain must keep that within 0 to 255.

    From 2**23 on, float32 holds only whole numbers, and holds them in its lowest bits. So one addition does the
    rounding, several times faster than `round` and torch's conversion from float.
    """
    rounded = torch.addcmul(_offsets(x.shape[1], x.dim(), zero), x, gain, out=x if overwrite else None)
    return rounded.view(torch.int32).to(torch.uint8)


@functools.cache
def _offsets(channels: int, dimensions: int, zero: int) -> Tensor:
    """2**23 + zero for each channel. With one number for all, torch would not vectorise the sum."""
    shape = (channels,) + (1,) * (dimensions - 2)
    return torch.full(shape, 2.0**23 + zero)
