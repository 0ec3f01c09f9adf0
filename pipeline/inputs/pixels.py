"""Judging from an array's type and shape whether it may hold the pixels of pictures."""

import re
from collections.abc import Sequence

SMALLEST_SIDE = 24  # MNIST has 28, and the maps of a network's last stage have less
FLAT_SIZES = (28 * 28, 32 * 32 * 3, 64 * 64 * 3)  # MNIST, CIFAR and the small ImageNets keep a picture in a row
_NPY_HEADER = re.compile(
    rb"\x93NUMPY.{4,6}\{'descr': '(?P<dtype>[<>|]\w+)',[^(]*\((?P<shape>[\d, ]{0,200})\)", re.DOTALL
)


def may_hold_pictures(dtype: str, shape: Sequence[int]) -> bool:
    """`dtype` is written as in `|u1`. A single plane is taken for a mask, and floats count only with three colours."""
    is_bytes = dtype.endswith("u1")
    if len(shape) < 3:
        return is_bytes and len(shape) == 2 and shape[1] in FLAT_SIZES

    channels, height, width = shape[-3:]
    if min(height, width) >= SMALLEST_SIDE and (is_bytes or channels == 3):
        return True

    height, width, channels = shape[-3:]
    usual_channels = (1, 3, 4) if is_bytes else (3,)
    return min(height, width) >= SMALLEST_SIDE and channels in usual_channels


def npy_may_hold_pictures(start: bytes) -> bool:
    """The same, from the start of a .npy file. False for any other file."""
    header = _NPY_HEADER.match(start)
    if header is None:
        return False
    shape = [int(length) for length in re.findall(rb"\d+", header["shape"])]
    return may_hold_pictures(header["dtype"].decode(), shape)
