"""Colour that is given by code points (ITU-T H.273) in place of a profile, as HEIC, AVIF and PNG files may."""

import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import Image

from pipeline.items import Refusal

HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
SRGB_TRANSFERS = {0, 1, 2, 4, 6, 13, 14, 15}  # these differ little, and viewers show them all alike
SRGB, WHITE = 1, (0.3127, 0.3290)
SRGB_PRIMARIES = {0, SRGB, 2, 5, 6, 7}  # unstated, sRGB's own, and television's, which are close
PRIMARIES = {  # the x and y of red, green and blue
    SRGB: [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.170, 0.797), (0.131, 0.046)],  # BT.2020
    12: [(0.680, 0.320), (0.265, 0.690), (0.150, 0.060)],  # Display P3
}


def wide_primaries(data: bytes, kind: str, has_profile: bool) -> int | None:
    """The primaries to convert from, if any. Raises Refusal for colour that has no one look in sRGB."""
    points = _of_png(data) if kind == "PNG" else _of_primary_item(data) if kind in ("HEIF", "AVIF") else None
    if points is None:
        return None
    primaries, transfer = points
    if transfer in HDR_TRANSFERS:
        raise Refusal(f"unsupported format: HDR ({HDR_TRANSFERS[transfer]})")
    if has_profile:
        return None
    if transfer not in SRGB_TRANSFERS or primaries not in SRGB_PRIMARIES | PRIMARIES.keys():
        raise Refusal(f"unsupported format: colour primaries {primaries} with transfer function {transfer}")
    return None if primaries in SRGB_PRIMARIES else primaries


def to_srgb(image: Image.Image, primaries: int) -> Image.Image:
    levels = np.arange(256, dtype=np.float32) / 255
    light = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    matrix = np.linalg.solve(_to_xyz(SRGB), _to_xyz(primaries)).astype(np.float32)
    converted = light[np.asarray(image)] @ matrix.T
    return Image.fromarray(np.searchsorted((light[:-1] + light[1:]) / 2, converted).astype(np.uint8))


def _to_xyz(primaries: int) -> np.ndarray:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in [*PRIMARIES[primaries], WHITE])
    columns = np.transpose(colours)
    return columns * np.linalg.solve(columns, white)


def _of_png(data: bytes) -> tuple[int, int] | None:
    at = data.find(b"\0\0\0\4cICP", 0, data.find(b"IDAT"))
    return (data[at + 8], data[at + 9]) if at > 0 else None


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at + 8 <= len(data) and (length := int.from_bytes(data[at : at + 4], "big")) >= 8:
        name = data[at + 4 : at + 8]
        yield name, b"" if name == b"mdat" else data[at + 8 : at + length]
        at += length


def _of_primary_item(data: bytes) -> tuple[int, int] | None:
    """A phone's picture also has other items, such as a gain map, whose colour is not the picture's."""
    with suppress(KeyError, IndexError, struct.error):
        meta = dict(_boxes(dict(_boxes(data))[b"meta"][4:]))
        boxes = dict(_boxes(meta[b"iprp"]))
        properties = list(_boxes(boxes[b"ipco"]))
        for number in _property_numbers(boxes[b"ipma"], int.from_bytes(meta[b"pitm"][4:], "big")):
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
