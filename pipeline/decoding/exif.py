"""Reading the tags in the first directory of EXIF data or of a TIFF file, and above all the orientation."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

PREFIX = b"Exif\0\0"
ORIENTATION = 0x0112  # the tag
AS_STORED = 1  # the orientation of a picture that is upright already

_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_DIRECTORY_POINTER_OFFSET = 4  # in the TIFF header
_ENTRY_BYTES = 12
_VALUE_OFFSET = 8  # in an entry
_LONG_TYPES = (4, 9)  # 32 bits, unsigned and signed


class Correction(NamedTuple):
    """The steps that make a picture upright, in this order."""

    swap_axes: bool = False
    flip_top_bottom: bool = False
    flip_left_right: bool = False


CORRECTIONS = {  # by orientation
    2: Correction(flip_left_right=True),
    3: Correction(flip_top_bottom=True, flip_left_right=True),
    4: Correction(flip_top_bottom=True),
    5: Correction(swap_axes=True),
    6: Correction(swap_axes=True, flip_left_right=True),
    7: Correction(swap_axes=True, flip_top_bottom=True, flip_left_right=True),
    8: Correction(swap_axes=True, flip_top_bottom=True),
}


def tags(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield each tag with its value, which is right only if that is one whole number. Damage ends the tags."""
    start = 0
    while data.startswith(PREFIX, start):
        start += len(PREFIX)
    byte_order = _BYTE_ORDERS.get(data[start : start + 2])
    if byte_order is None:
        return
    with suppress(struct.error):
        (directory_offset,) = struct.unpack_from(byte_order + "I", data, start + _DIRECTORY_POINTER_OFFSET)
        (count,) = struct.unpack_from(byte_order + "H", data, start + directory_offset)
        first_entry = start + directory_offset + 2
        for entry in range(first_entry, first_entry + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, value_type = struct.unpack_from(byte_order + "HH", data, entry)
            value_format = "I" if value_type in _LONG_TYPES else "H"
            (value,) = struct.unpack_from(byte_order + value_format, data, entry + _VALUE_OFFSET)
            yield tag, value


def orientation(data: bytes) -> int:
    """AS_STORED when the tag is absent or unreadable, as browsers have it."""
    for tag, value in tags(data):
        if tag == ORIENTATION:
            return value if value in CORRECTIONS else AS_STORED
    return AS_STORED
