"""Parsing and checking a PNG's chunks, and decoding PNG photos faster than Pillow does."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np

from pipeline.decoding.jpeg import NO_END
from pipeline.items import Refusal

PIXEL_DATA = b"IDAT"
END = b"IEND"
CODE_POINTS = b"cICP"
CHUNKS_FOR_PILLOW = {b"tRNS", b"eXIf", b"acTL"}  # a colour that stands for transparent, an orientation, an animation

SIGNATURE_BYTES = 8
CHUNK_HEADER = struct.Struct(">I4s")  # the body's length, and the name
CHECKSUM_BYTES = 4
IMAGE_HEADER = struct.Struct(">IIBBBBB")  # the first chunk's body
IMAGE_HEADER_START = SIGNATURE_BYTES + CHUNK_HEADER.size
IMAGE_HEADER_END = IMAGE_HEADER_START + IMAGE_HEADER.size + CHECKSUM_BYTES
CHANNELS = {2: 3, 6: 4}  # by colour type: RGB, and RGB with alpha

PHOTO_BYTES_A_PIXEL = 0.5  # Pillow is the faster on files that compress better, such as screenshots
MOST_PIXELS = 32_000_000  # `decode` makes several copies


def chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, bytes]]:
    """Yield each chunk's name, body and checksum, up to the end marker or to where the file breaks off."""
    view = memoryview(data)
    body_start = SIGNATURE_BYTES + CHUNK_HEADER.size
    while body_start + CHECKSUM_BYTES <= len(data):
        length, name = CHUNK_HEADER.unpack_from(data, body_start - CHUNK_HEADER.size)
        if not name.isalpha():
            return
        body_end = body_start + length
        yield name, view[body_start:body_end], data[body_end : body_end + CHECKSUM_BYTES]
        if name == END:
            return
        body_start = body_end + CHECKSUM_BYTES + CHUNK_HEADER.size


def check(data: bytes) -> None:
    """Refuse a file that is cut, or whose pixel data fails a checksum. Pillow can decode that to a wrong picture."""
    all_chunks = list(chunks(data))
    if not any(name == END for name, _, _ in all_chunks):
        raise Refusal(NO_END)
    for name, body, checksum in all_chunks:
        if name == PIXEL_DATA and checksum != _checksum(name, body):
            raise Refusal("corrupt: its pixel data fails its checksum")


def colour_code_points(data: bytes) -> tuple[int, int] | None:
    """The code points of the primaries and the transfer function, if the file gives them."""
    for name, body, _ in chunks(data):
        if name == CODE_POINTS and len(body) == 4:
            primaries, transfer, _matrix, _is_full_range = body
            return primaries, transfer
    return None


def decode_if_faster(data: bytes, pixel_count: int) -> np.ndarray | None:
    """The pixels, or None for a file that is left to Pillow. That includes every file that fails here."""
    if pixel_count <= MOST_PIXELS and len(data) >= PHOTO_BYTES_A_PIXEL * pixel_count:
        with suppress(imagecodecs.DeflateError, imagecodecs.SpngError):
            return decode(data)
    return None


def decode(data: bytes) -> np.ndarray | None:
    """The pixels, or None unless the file is plain 8-bit RGB or RGBA.

    libdeflate inflates photos faster than the zlib inside PNG decoders, so spng is given a copy that is not compressed.
    """
    width, height, bits, colour_type, _, _, is_interlaced = IMAGE_HEADER.unpack_from(data, IMAGE_HEADER_START)
    if bits != 8 or colour_type not in CHANNELS or is_interlaced:
        return None
    all_chunks = list(chunks(data))
    if any(name in CHUNKS_FOR_PILLOW for name, _, _ in all_chunks):
        return None
    compressed = b"".join(body for name, body, _ in all_chunks if name == PIXEL_DATA)
    line_bytes = 1 + width * CHANNELS[colour_type]  # each line begins with its filter's number
    lines = imagecodecs.deflate_decode(compressed, out=height * line_bytes)
    uncompressed = imagecodecs.deflate_encode(lines, level=0)
    copy = b"".join([data[:IMAGE_HEADER_END], *_new_chunk(PIXEL_DATA, uncompressed), *_new_chunk(END, b"")])
    return imagecodecs.spng_decode(copy)


def _new_chunk(name: bytes, body: bytes | bytearray) -> list[bytes | bytearray]:
    """In pieces, so that the body is copied only once."""
    return [CHUNK_HEADER.pack(len(body), name), body, _checksum(name, body)]


def _checksum(name: bytes, body: Any) -> bytes:
    checksum = imagecodecs.deflate_crc32(name)
    if len(body):
        checksum = imagecodecs.deflate_crc32(body, checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "big")
