"""Downloads that were given their full size at the start and then stopped, so that they end in zeros.

Decoders of these formats make a picture of the zeros, and in an uncompressed one zeros are also plain black.
"""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import ROWSPERSTRIP, STRIPBYTECOUNTS, STRIPOFFSETS, TILEBYTECOUNTS, TILELENGTH, TILEOFFSETS

from pipeline.items import Refusal

REASON = "truncated: it ends in zeros"
HOLE = bytes(256)  # this many in a row may be a part that was never downloaded
FEWEST_BYTES = 24  # of a row, to judge by
MASK_VALUES = 32  # a picture with no more byte values than this is a mask or a drawing


class Layout(NamedTuple):
    """Where the first frame's pixels are in a file."""

    starts: list[int]  # of its strips or tiles
    end: int
    row_bytes: int | None  # None if they are compressed


def check(image: Image.Image, data: bytes) -> None:
    """For a BMP, TIFF or PNM file that Pillow has opened."""
    layout = _layout(image, data)
    if layout is None or not data.endswith(HOLE, 0, layout.end):
        return
    if layout.row_bytes is None or _stops_inside_a_busy_row(data, layout, layout.row_bytes):
        raise Refusal(REASON)


def check_lossless_webp(data: bytes, end: int) -> None:
    """Its codes may well be zeros, but a whole picture needs every one of them, up to `end`."""
    if not data.endswith(HOLE, 0, end):
        return
    altered = data[: end - 16] + b"\xff" * 16 + data[end:]
    picture = Image.open(io.BytesIO(data), formats=["WEBP"]).tobytes()
    try:
        is_unused = Image.open(io.BytesIO(altered), formats=["WEBP"]).tobytes() == picture
    except OSError:
        is_unused = False
    if is_unused:
        raise Refusal(REASON)


def _layout(image: Any, data: bytes) -> Layout | None:
    if image.format == "TIFF":
        tags = image.tag_v2
        starts = tags.get(TILEOFFSETS) or tags.get(STRIPOFFSETS)
        sizes = tags.get(TILEBYTECOUNTS) or tags.get(STRIPBYTECOUNTS)
        if not starts or not sizes:
            return None
        rows = tags.get(TILELENGTH) or min(tags.get(ROWSPERSTRIP, image.height), image.height)
        end = max(start + size for start, size in zip(starts, sizes, strict=False))
        return Layout(list(starts), end, sizes[0] // rows if image.info["compression"] == "raw" else None)
    if image.format not in ("BMP", "PPM"):
        return None
    tile = image.tile[0]
    if tile.codec_name in ("bmp_rle", "ppm_plain"):
        return Layout([tile.offset], len(data), None)
    row_bytes = tile.args[1] if image.format == "BMP" else (len(data) - tile.offset) // image.height
    return Layout([tile.offset], tile.offset + row_bytes * image.height, row_bytes)


def _stops_inside_a_busy_row(data: bytes, layout: Layout, row_bytes: int) -> bool:
    """A black border begins where a row does, or is there in the row before too. A mask has few values."""
    stop = len(data[: layout.end].rstrip(b"\0"))
    start = max((start for start in layout.starts if start < stop), default=None)
    if start is None or row_bytes == 0 or stop - row_bytes < min(layout.starts):
        return False
    missing = -(stop - start) % row_bytes
    before = np.frombuffer(data, np.uint8, stop - min(layout.starts), min(layout.starts))
    above = before[-row_bytes:][:missing]  # what the row before has in place of this row's zeros
    is_abrupt = missing >= FEWEST_BYTES and np.mean(above > 0) > 0.6 and above.mean() > 12
    return bool(is_abrupt) and len(np.unique(before[:: len(before) // 100_000 | 1])) > MASK_VALUES
