"""The cheap look at every image, which refuses broken ones and picks the decoder."""

import struct

from pipeline import careful, jpeg, kinds
from pipeline.items import Header, Refusal


def screen(data: bytes) -> Header:
    """Raises Refusal for a file that gets no features."""
    kind = kinds.image_format(data)
    if kind is None:
        raise Refusal("not an image")
    if kind == "JPEG":
        return jpeg.screen(data)
    if kind == "PNG":
        _check_png(data)
    elif kind == "WEBP" and len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise Refusal("truncated: it is shorter than its header says")
    elif kind == "WEBP" and data.endswith(bytes(jpeg.HOLE)) and data[12:16] == b"VP8 ":
        raise Refusal("truncated: it ends in zeros")  # lossy WebP decodes them as picture
    elif kind in ("AVIF", "HEIF"):
        _check_boxes(data)
    return careful.header(data, kind)


def _check_png(data: bytes) -> None:
    at = 8
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"IEND":
            return
        if not name.isalpha():
            break
        at += 12 + length
    raise Refusal("truncated: it has no end marker")


def _check_boxes(data: bytes) -> None:
    at = 0
    while at + 16 <= len(data):
        length, name, long_length = struct.unpack_from(">I4sQ", data, at)
        length = long_length if length == 1 else length
        if length < 8 or not name.isalnum():  # runs to the end of the file, or is a trailer
            return
        at += length
    if at > len(data):
        raise Refusal("truncated: it is shorter than its header says")
