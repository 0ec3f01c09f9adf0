"""A PNG's chunks, and a quick way to the pixels of the commonest kind."""

import struct
from collections.abc import Iterator

import imagecodecs
import numpy as np

SIGNATURE_BYTES, HEADER_END = 8, 33
END_CHUNK = b"\0\0\0\0IEND\xae\x42\x60\x82"
CHANNELS = {2: 3, 6: 4}  # by colour type: RGB, and RGB with alpha
FOR_PILLOW = {b"tRNS", b"eXIf", b"acTL"}  # a colour that stands for transparent, an orientation, an animation


def chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's name and body, up to the end marker or to where the file breaks off."""
    at, view = SIGNATURE_BYTES, memoryview(data)
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        if not name.isalpha():
            return
        yield name, view[at + 8 : at + 8 + length]
        if name == b"IEND":
            return
        at += 12 + length


def pixels(data: bytes) -> np.ndarray | None:
    """In a third of Pillow's time. None unless the file is plain 8-bit RGB or RGBA.

    libdeflate inflates much faster than the zlib inside PNG decoders, so spng is given a copy that is not compressed.
    """
    width, height, bits, colour_type, _, _, interlaced = struct.unpack_from(">IIBBBBB", data, 16)
    parts = list(chunks(data))
    if bits != 8 or colour_type not in CHANNELS or interlaced or any(name in FOR_PILLOW for name, _ in parts):
        return None
    compressed = b"".join(body for name, body in parts if name == b"IDAT")
    lines = imagecodecs.deflate_decode(compressed, out=height * (1 + width * CHANNELS[colour_type]))
    stored = imagecodecs.deflate_encode(lines, level=0)
    checksum = imagecodecs.deflate_crc32(stored, imagecodecs.deflate_crc32(b"IDAT"))
    chunk = [struct.pack(">I4s", len(stored), b"IDAT"), stored, struct.pack(">I", checksum)]
    return imagecodecs.spng_decode(b"".join([data[:HEADER_END], *chunk, END_CHUNK]))
