"""Parsing the boxes (ISO base media file format) that HEIC and AVIF files are made of."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

MEDIA_DATA = b"mdat"
METADATA = b"meta"
PRIMARY_ITEM = b"pitm"
ITEM_PROPERTIES = b"iprp"
PROPERTY_LIST = b"ipco"
PROPERTY_ASSOCIATIONS = b"ipma"
COLOUR = b"colr"
CODE_POINTS = b"nclx"  # begins a colour box that holds no profile

HEADER_BYTES = 8  # a length and a name
LONG_HEADER_BYTES = 16
VERSION_AND_FLAGS_BYTES = 4  # they begin the body of some boxes
# Two lengths have a meaning of their own.
UP_TO_THE_END = 0
LONG_LENGTH_FOLLOWS = 1


class Box(NamedTuple):
    """A box's name, and where its body lies in the data."""

    name: bytes
    start: int
    end: int  # beyond the data, for the last box of a cut file


def boxes(data: bytes) -> Iterator[Box]:
    position = 0
    while position + HEADER_BYTES <= len(data):
        length, name = struct.unpack_from(">I4s", data, position)
        body_start = position + HEADER_BYTES
        if length == UP_TO_THE_END:
            length = len(data) - position
        elif length == LONG_LENGTH_FOLLOWS:
            body_start = position + LONG_HEADER_BYTES
            length = int.from_bytes(data[position + HEADER_BYTES : body_start], "big")
        if length < HEADER_BYTES or not name.strip().isalnum():  # a trailer
            return
        position += length
        yield Box(name, body_start, position)


def primary_colour(data: bytes) -> tuple[int, int] | None:
    """The code points of the primary item's primaries and transfer. Others, such as a gain map, have their own."""
    with suppress(KeyError, IndexError, struct.error):
        top_level = dict(_bodies(data))
        metadata = dict(_bodies(top_level[METADATA][VERSION_AND_FLAGS_BYTES:]))
        primary_item = int.from_bytes(metadata[PRIMARY_ITEM][VERSION_AND_FLAGS_BYTES:], "big")
        item_properties = dict(_bodies(metadata[ITEM_PROPERTIES]))
        properties = _bodies(item_properties[PROPERTY_LIST])
        for number in _property_numbers(item_properties[PROPERTY_ASSOCIATIONS], primary_item):
            name, body = properties[number - 1]
            if number and name == COLOUR and body.startswith(CODE_POINTS):
                return struct.unpack_from(">HH", body, len(CODE_POINTS))
    return None


def _bodies(data: bytes) -> list[tuple[bytes, bytes]]:
    return [(box.name, data[box.start : box.end]) for box in boxes(data) if box.name != MEDIA_DATA]


def _property_numbers(associations: bytes, wanted_item: int) -> list[int]:
    """The numbers of an item's properties. They count from 1, and 0 means none."""
    version = associations[0]
    flags = associations[3]
    item_bytes = 4 if version else 2
    number_bytes = 2 if flags & 1 else 1
    number_mask = (1 << (8 * number_bytes - 1)) - 1  # the top bit is a flag

    position = VERSION_AND_FLAGS_BYTES + 4  # past the count of items
    while position < len(associations):
        item = int.from_bytes(associations[position : position + item_bytes], "big")
        count = associations[position + item_bytes]
        first_number = position + item_bytes + 1
        position = first_number + count * number_bytes
        if item == wanted_item:
            starts = range(first_number, position, number_bytes)
            return [int.from_bytes(associations[start : start + number_bytes], "big") & number_mask for start in starts]
    return []
