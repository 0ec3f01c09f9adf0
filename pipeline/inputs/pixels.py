"""Whether an array of numbers could be pictures, judged by its type and shape."""

import re
from collections.abc import Sequence

SMALLEST_SIDE = 24  # MNIST has 28, and the maps of a network's last stage have less
FLAT_SIZES = (28 * 28, 32 * 32 * 3, 64 * 64 * 3)  # MNIST, CIFAR and the small ImageNets keep a picture in a row
_NPY_HEADER = re.compile(rb"\x93NUMPY.{4,6}\{'descr': '([<>|]\w+)',[^(]*\(([\d, ]{0,200})\)", re.DOTALL)


def could_be(dtype: str, shape: Sequence[int]) -> bool:
    """`dtype` is spelled as in `|u1`. A single plane is taken for a mask, and floats count only with three colours."""
    is_bytes = dtype.endswith("u1")
    if len(shape) < 3:
        return is_bytes and len(shape) == 2 and shape[1] in FLAT_SIZES
    channels_first = min(shape[-2:]) >= SMALLEST_SIDE and (is_bytes or shape[-3] == 3)
    channels_last = min(shape[-3:-1]) >= SMALLEST_SIDE and shape[-1] in ((1, 3, 4) if is_bytes else (3,))
    return channels_first or channels_last


def in_npy(head: bytes) -> bool:
    match = _NPY_HEADER.match(head)
    return match is not None and could_be(match[1].decode(), [int(side) for side in re.findall(rb"\d+", match[2])])
