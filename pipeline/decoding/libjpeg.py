"""Decoding a JPEG with libjpeg's warnings on, to find its damage. Pillow silently paints missing blocks gray."""

import io
import random
import re

import numpy as np
import simplejpeg
from PIL import Image

from pipeline.decoding import markers
from pipeline.decoding.jpeg import CMYK, COLOUR, GRAY, Jpeg
from pipeline.items import Refusal

DATA_ENDS = "truncated: its data ends before the picture does"
SPARE_BYTES = 32  # encoders often leave a few
NOISE_BYTES = 64
_SMALLEST_SIZE = {"min_height": 1, "min_width": 1}  # an eighth, which still decodes every block
_COLOUR_SPACES = {GRAY: "GRAY", COLOUR: "RGB"}  # by the count of components


def check(jpeg: Jpeg) -> None:
    """Refuse the file if data is missing or wrong."""
    colour_space = "CMYK" if len(jpeg.component_ids) == CMYK else "GRAY"
    _decode(jpeg, colour_space, **_SMALLEST_SIZE)


def checked_pixels(jpeg: Jpeg) -> np.ndarray | None:
    """The same check, and with it the gray or RGB picture. None leaves a sound but unusual file to Pillow."""
    colour_space = _COLOUR_SPACES.get(len(jpeg.component_ids))
    if colour_space is None:
        check(jpeg)
        return None
    return _decode(jpeg, colour_space)


def decodes_without_warning(data: bytes) -> bool:
    try:
        simplejpeg.decode_jpeg(data, "GRAY", strict=True, **_SMALLEST_SIZE)
    except ValueError:
        return False
    return True


def _decode(jpeg: Jpeg, colour_space: str, **size: int) -> np.ndarray | None:
    """The pixels, or None after a harmless warning. Raises Refusal for damage."""
    try:
        return simplejpeg.decode_jpeg(jpeg.clean_copy(), colour_space, strict=True, **size)
    except (ValueError, KeyError) as error:
        message = str(error)
    if "insufficient memory" in message.lower():
        raise MemoryError(message)
    if "premature end" in message.lower() or "found marker 0xd9 instead of RST" in message:
        raise Refusal(DATA_ENDS)
    if message.startswith("Corrupt") and not _is_about_padding(jpeg, message):
        _, _, detail = message.partition(": ")
        raise Refusal(f"corrupt: {detail}")
    # libjpeg gives only its first warning, and that one was harmless.
    if _reads_past_its_end(jpeg):
        raise Refusal(DATA_ENDS)
    return None


def _is_about_padding(jpeg: Jpeg, warning: str) -> bool:
    """Whether it tells of unused bytes that are an encoder's filler, and no sign that decoding went wrong."""
    match = re.search(r"(\d+) extraneous bytes before marker", warning)
    if not match:
        return False
    unused_bytes = int(match[1])
    if unused_bytes < SPARE_BYTES:
        return True
    # Cameras pad a scan with zeros. Had the decoder used the zeros, they would be missing data.
    for scan in jpeg.scans:
        coded = jpeg.data[scan.start : scan.end]
        final_zeros = len(coded) - len(coded.rstrip(b"\0"))
        if abs(final_zeros - unused_bytes) < SPARE_BYTES:
            return True
    return False


def _reads_past_its_end(jpeg: Jpeg) -> bool:
    """Whether noise after the file's data changes the picture, as it can only if a decoder still wants blocks."""
    generator = random.Random(0)
    pixels = _pillow_pixels(jpeg.clean_copy())
    # A decoder may be waiting for a restart marker, and only the right one of the eight makes it go on.
    for restart in markers.RESTARTS:
        noise = generator.randbytes(NOISE_BYTES).replace(b"\xff", b"")
        extra_data = noise + bytes([markers.PREFIX, restart]) + noise
        if _pillow_pixels(jpeg.clean_copy(extra_data)) != pixels:
            return True
    return False


def _pillow_pixels(data: bytes) -> bytes:
    try:
        return Image.open(io.BytesIO(data), formats=["JPEG"]).tobytes()
    except Image.UnidentifiedImageError:
        raise Refusal("corrupt: its JPEG header is unreadable") from None
    except OSError as error:
        raise Refusal(f"corrupt: {error}") from None
