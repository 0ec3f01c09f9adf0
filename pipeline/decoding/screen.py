"""Screening: a quick check of every picture's structure, which refuses broken files and chooses the decoder."""

import struct

from pipeline.decoding import boxes, exif, jpeg, pillow, png, zeros
from pipeline.decoding.plain import is_plain
from pipeline.inputs import formats
from pipeline.items import Header, Refusal

# TIFF
DNG_VERSION_TAG = 50706
PHOTOMETRIC_TAG = 262
SENSOR_DATA = (32803, 34892)  # values of that tag: as a mosaic, or linear
BIGTIFF_SIGNATURES = (b"II+\0", b"MM\0+")
CANON_SIGNATURE = b"CR\2"
TIFF_HEADER_BYTES = 8

# WebP
RIFF_HEADER_BYTES = 12
CHUNK_HEADER = struct.Struct("<4sI")  # the name, and the body's length
LOSSY_PICTURE = b"VP8 "
LOSSLESS_PICTURE = b"VP8L"
ANIMATION_FRAME = b"ANMF"
FRAME_HEADER_BYTES = 16


def screen(data: bytes) -> Header:
    """What a picture's header says. Raises Refusal for a file that gets no features."""
    image_format = formats.image_format(data)
    if image_format is None:
        raise Refusal("not an image")
    if image_format == "JPEG":
        return _screen_jpeg(data)
    if image_format == "PNG":
        png.check(data)
    elif image_format == "WEBP":
        _check_webp(data)
    elif image_format in ("AVIF", "HEIF"):
        _check_boxes(data)
    elif image_format == "TIFF":
        _refuse_camera_raw(data)
    elif image_format == "JPEG2000":
        zeros.check_compressed(data, len(data))
    return pillow.header(data, image_format)


def _screen_jpeg(data: bytes) -> Header:
    parsed = jpeg.parse(data)
    orientation = parsed.orientation or exif.AS_STORED
    plain = parsed if is_plain(parsed) else None
    return Header("JPEG", parsed.width, parsed.height, orientation, parsed.progressive, plain=plain)


def _refuse_camera_raw(data: bytes) -> None:
    """Most cameras' RAW files are TIFF files, in which Pillow would find a thumbnail or a preview."""
    tags = {} if data.startswith(BIGTIFF_SIGNATURES) else dict(exif.tags(data))  # BigTIFF lays its tags out otherwise
    is_canon = data.startswith(CANON_SIGNATURE, TIFF_HEADER_BYTES)
    if is_canon or DNG_VERSION_TAG in tags or tags.get(PHOTOMETRIC_TAG) in SENSOR_DATA:
        raise Refusal(formats.CAMERA_RAW)


def _check_length(data: bytes, end: int) -> None:
    if end > len(data):
        raise Refusal("truncated: it is shorter than its header says")


def _check_webp(data: bytes) -> None:
    """Check the file's length, and the data of its first frame."""
    _, riff_length = CHUNK_HEADER.unpack_from(data)
    file_end = CHUNK_HEADER.size + riff_length
    _check_length(data, file_end)
    position = RIFF_HEADER_BYTES
    while position + CHUNK_HEADER.size <= file_end:
        name, length = CHUNK_HEADER.unpack_from(data, position)
        body = position + CHUNK_HEADER.size
        end = body + length
        if name in (LOSSY_PICTURE, LOSSLESS_PICTURE):
            _check_length(data, end)
            if name == LOSSY_PICTURE:
                zeros.check_compressed(data, end)
            else:
                with pillow.as_refusals("WEBP"):
                    zeros.check_lossless_webp(data, end)
            return
        # A frame of an animation holds chunks in turn. Any other chunk is skipped, with its padding.
        position = body + FRAME_HEADER_BYTES if name == ANIMATION_FRAME else end + length % 2


def _check_boxes(data: bytes) -> None:
    for box in boxes.boxes(data):
        if box.name in (boxes.MEDIA_DATA, boxes.METADATA):
            _check_length(data, box.end)
        if box.name == boxes.MEDIA_DATA:
            zeros.check_compressed(data, box.end)
