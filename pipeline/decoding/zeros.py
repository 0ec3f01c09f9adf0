"""Detecting downloads that were given their full size at the start and then stopped, so that they end in zeros.

Decoders of these formats make a picture of the zeros, and in an uncompressed one zeros are also plain black.
"""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import ROWSPERSTRIP, STRIPBYTECOUNTS, STRIPOFFSETS, TILEBYTECOUNTS, TILELENGTH, TILEOFFSETS

from pipeline.decoding.jpeg import Jpeg
from pipeline.items import Refusal

REASON = "truncated: it ends in zeros"
ZERO_RUN = bytes(256)  # this many in a row may be a part that was never downloaded
JPEG_SAMPLE_STEP = 32  # bytes
ALTERED_BYTES = 16  # at the end of a lossless WebP

# For uncompressed pictures, whose row of zeros is compared with the row before it.
FEWEST_BYTES = 24  # of a row, to judge by
BUSY_SHARE = 0.6  # of the bytes are not zero in a busy row
BUSY_MEAN = 12  # of 255
MASK_VALUES = 32  # a picture with no more byte values than this is a mask or a drawing
SAMPLE_BYTES = 100_000  # in which to count those values


class PixelLayout(NamedTuple):
    """Where the first frame's pixels are in a file."""

    starts: list[int]  # of its strips or tiles
    end: int
    row_bytes: int | None  # None if they are compressed


def may_be_in_jpeg(jpeg: Jpeg) -> bool:
    """Whether a JPEG's coded data may have a run of zeros anywhere. Only a sample of its bytes is looked at."""
    sample = jpeg.data[jpeg.scans[0].start : jpeg.scans[-1].end : JPEG_SAMPLE_STEP]
    return ZERO_RUN[::JPEG_SAMPLE_STEP] in sample


def check_compressed(data: bytes, end: int) -> None:
    """Refuse compressed data that has a run of zeros just before `end`."""
    if data.endswith(ZERO_RUN, 0, end):
        raise Refusal(REASON)


def check_lossless_webp(data: bytes, end: int) -> None:
    """Its codes may well be zeros, but a whole picture needs every one of them, up to `end`."""
    if not data.endswith(ZERO_RUN, 0, end):
        return
    altered = data[: end - ALTERED_BYTES] + b"\xff" * ALTERED_BYTES + data[end:]
    pixels = _webp_pixels(data)
    try:
        is_end_unused = _webp_pixels(altered) == pixels
    except OSError:
        is_end_unused = False
    if is_end_unused:
        raise Refusal(REASON)


def _webp_pixels(data: bytes) -> bytes:
    return Image.open(io.BytesIO(data), formats=["WEBP"]).tobytes()


def check_bitmap(image: Image.Image, data: bytes) -> None:
    """Refuse a BMP, TIFF or PNM file whose pixels end in zeros that are not black. Other formats pass."""
    if image.format == "TIFF":
        layout = _tiff_layout(image)
    elif image.format in ("BMP", "PPM"):
        layout = _bmp_or_pnm_layout(image, data)
    else:
        return
    if layout is None or not data.endswith(ZERO_RUN, 0, layout.end):
        return
    if layout.row_bytes is None or _stops_inside_a_busy_row(data, layout, layout.row_bytes):
        raise Refusal(REASON)


def _tiff_layout(image: Any) -> PixelLayout | None:
    tags = image.tag_v2
    starts = tags.get(TILEOFFSETS) or tags.get(STRIPOFFSETS)
    sizes = tags.get(TILEBYTECOUNTS) or tags.get(STRIPBYTECOUNTS)
    if not starts or not sizes:
        return None
    end = max(start + size for start, size in zip(starts, sizes, strict=False))
    if image.info["compression"] != "raw":
        return PixelLayout(list(starts), end, row_bytes=None)
    rows_in_first = tags.get(TILELENGTH) or min(tags.get(ROWSPERSTRIP, image.height), image.height)
    return PixelLayout(list(starts), end, row_bytes=sizes[0] // rows_in_first)


def _bmp_or_pnm_layout(image: Any, data: bytes) -> PixelLayout:
    tile = image.tile[0]
    if tile.codec_name in ("bmp_rle", "ppm_plain"):
        return PixelLayout([tile.offset], len(data), row_bytes=None)
    if image.format == "BMP":
        _raw_mode, row_bytes, *_ = tile.args
    else:
        row_bytes = (len(data) - tile.offset) // image.height
    return PixelLayout([tile.offset], tile.offset + row_bytes * image.height, row_bytes)


def _stops_inside_a_busy_row(data: bytes, layout: PixelLayout, row_bytes: int) -> bool:
    """A black border begins where a row does, or is there in the row before too. A mask has few values."""
    pixels_start = min(layout.starts)
    zeros_start = len(data[: layout.end].rstrip(b"\0"))
    strip_start = max((start for start in layout.starts if start < zeros_start), default=None)
    if strip_start is None or row_bytes == 0 or zeros_start - pixels_start < row_bytes:
        return False

    zeros_in_row = -(zeros_start - strip_start) % row_bytes
    if zeros_in_row < FEWEST_BYTES:
        return False
    before_zeros = np.frombuffer(data, np.uint8, count=zeros_start - pixels_start, offset=pixels_start)
    above_zeros = before_zeros[-row_bytes:][:zeros_in_row]  # the same columns, one row up
    is_busy = np.mean(above_zeros > 0) > BUSY_SHARE and above_zeros.mean() > BUSY_MEAN
    if not is_busy:
        return False
    odd_step = (len(before_zeros) // SAMPLE_BYTES) | 1
    return len(np.unique(before_zeros[::odd_step])) > MASK_VALUES
