"""The boxes that HEIC and AVIF files are made of."""

import struct
from collections.abc import Iterator
from contextlib import suppress


def boxes(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each box's name, and where its body starts and ends. A cut file's last box ends beyond the data."""
    at = 0
    while at + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        body = at + (16 if length == 1 else 8)
        length = {0: len(data) - at, 1: int.from_bytes(data[at + 8 : at + 16], "big")}.get(length, length)
        if length < 8 or not name.strip().isalnum():  # a trailer
            return
        at += length
        yield name, body, at


def _bodies(data: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, data[start:end]) for name, start, end in boxes(data) if name != b"mdat"]


def primary_colour(data: bytes) -> tuple[int, int] | None:
    """The code points of the primary item's primaries and transfer. Others, such as a gain map, have their own."""
    with suppress(KeyError, IndexError, struct.error):
        meta = dict(_bodies(dict(_bodies(data))[b"meta"][4:]))
        item_boxes = dict(_bodies(meta[b"iprp"]))
        properties = _bodies(item_boxes[b"ipco"])
        for number in _property_numbers(item_boxes[b"ipma"], int.from_bytes(meta[b"pitm"][4:], "big")):
            name, body = properties[number - 1]
            if number and name == b"colr" and body.startswith(b"nclx"):
                return struct.unpack_from(">HH", body, 4)
    return None


def _property_numbers(associations: bytes, wanted: int) -> list[int]:
    item_bytes = 4 if associations[0] else 2
    number_bytes = 2 if associations[3] & 1 else 1
    at = 8
    while at < len(associations):
        item = int.from_bytes(associations[at : at + item_bytes], "big")
        first = at + item_bytes + 1
        at = first + associations[first - 1] * number_bytes
        if item == wanted:
            entries = (associations[place : place + number_bytes] for place in range(first, at, number_bytes))
            return [int.from_bytes(entry, "big") % 2 ** (8 * number_bytes - 1) for entry in entries]  # less a flag
    return []
