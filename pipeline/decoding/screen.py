"""The cheap look at every image, which refuses broken ones and picks the decoder."""

import struct

from pipeline.decoding import exif, jpeg, pillow, png, zeros
from pipeline.decoding.boxes import boxes
from pipeline.inputs import formats
from pipeline.items import Header, Refusal

DNG_VERSION, PHOTOMETRIC = 50706, 262  # TIFF tags
SENSOR_DATA = (32803, 34892)  # as a mosaic, or linear


def screen(data: bytes) -> Header:
    """Raises Refusal for a file that gets no features."""
    kind = formats.image_format(data)
    if kind is None:
        raise Refusal("not an image")
    if kind == "JPEG":
        return jpeg.screen(data)
    if kind == "PNG":
        _check_png(data)
    elif kind == "WEBP":
        _check_webp(data)
    elif kind in ("AVIF", "HEIF"):
        _check_boxes(data)
    elif kind == "TIFF":
        _refuse_raw(data)
    elif kind == "JPEG2000":
        _check_end(data, len(data), lossy=True)
    return pillow.header(data, kind)


def _refuse_raw(data: bytes) -> None:
    """Most cameras' RAW files are TIFF files, in which Pillow would find a thumbnail or a preview."""
    tags = {} if b"+" in data[2:4] else dict(exif.tags(data))  # BigTIFF lays its tags out otherwise
    if DNG_VERSION in tags or tags.get(PHOTOMETRIC) in SENSOR_DATA or data.startswith(b"CR\2", 8):
        raise Refusal(formats.CAMERA_RAW)


def _check_end(data: bytes, end: int, lossy: bool) -> None:
    if end > len(data):
        raise Refusal("truncated: it is shorter than its header says")
    if lossy and data.endswith(zeros.HOLE, 0, end):  # these decoders would make a picture of the zeros
        raise Refusal(zeros.REASON)


def _check_png(data: bytes) -> None:
    if not any(name == b"IEND" for name, _ in png.chunks(data)):
        raise Refusal(jpeg.NO_END)


def _check_webp(data: bytes) -> None:
    at, end = 12, 8 + int.from_bytes(data[4:8], "little")
    _check_end(data, end, lossy=False)
    while at + 8 <= end:
        name, length = struct.unpack_from("<4sI", data, at)
        if name in (b"VP8 ", b"VP8L"):  # the first frame
            _check_end(data, at + 8 + length, lossy=name == b"VP8 ")
            with pillow.as_refusals("WEBP"):
                return zeros.check_lossless_webp(data, at + 8 + length)
        at += 8 + (16 if name == b"ANMF" else length + length % 2)  # a frame of an animation holds chunks in turn


def _check_boxes(data: bytes) -> None:
    for name, _, end in boxes(data):
        if name in (b"mdat", b"meta"):
            _check_end(data, end, lossy=name == b"mdat")
