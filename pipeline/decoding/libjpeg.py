"""Decoding a JPEG on the CPU in order to find its damage. Pillow paints missing blocks gray and says nothing."""

import io
import random
import re

import numpy as np
import simplejpeg
from PIL import Image

from pipeline.decoding.jpeg import Jpeg
from pipeline.items import Refusal

SLACK = 32  # encoders often leave a few spare bytes
DATA_ENDS = "truncated: its data ends before the picture does"


def check(jpeg: Jpeg) -> None:
    """Decode every block, at an eighth of the size, and refuse the file if data is missing or wrong."""
    _decode(jpeg, "CMYK" if len(jpeg.components) == 12 else "GRAY", min_height=1, min_width=1)


def pixels(jpeg: Jpeg) -> np.ndarray | None:
    """The same check, and with it the gray or RGB picture. None leaves a sound but unusual file to Pillow."""
    space = {3: "GRAY", 9: "RGB"}.get(len(jpeg.components))
    if space is None:
        check(jpeg)
        return None
    return _decode(jpeg, space)


def is_faultless(data: bytes) -> bool:
    """Whether libjpeg decodes these bytes with no warning at all."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError:
        return False
    return True


def _decode(jpeg: Jpeg, space: str, **size: int) -> np.ndarray | None:
    try:
        return simplejpeg.decode_jpeg(jpeg.tidy_copy(), space, strict=True, **size)
    except (ValueError, KeyError) as error:
        message = str(error)
    if "nsufficient memory" in message:
        raise MemoryError(message)
    if "remature end" in message or "found marker 0xd9 instead of RST" in message:
        raise Refusal(DATA_ENDS)
    if message.startswith("Corrupt") and not _is_padding(jpeg, message):
        raise Refusal(f"corrupt: {message.partition(': ')[2]}")
    # libjpeg gives only its first complaint, and that one was harmless.
    if _reads_past_its_end(jpeg):
        raise Refusal(DATA_ENDS)
    return None


def _is_padding(jpeg: Jpeg, message: str) -> bool:
    """Whether bytes that libjpeg did not need are an encoder's filler, and no sign that decoding went astray."""
    if not (spare := re.search(r"(\d+) extraneous bytes before marker", message)):
        return False
    count = int(spare[1])
    # Cameras pad a scan with zeros. Had the decoder used the zeros, they would be missing data.
    scans = (jpeg.data[scan.start : scan.end] for scan in jpeg.scans)
    return count < SLACK or any(abs(len(scan) - len(scan.rstrip(b"\0")) - count) < SLACK for scan in scans)


def _reads_past_its_end(jpeg: Jpeg) -> bool:
    """Whether noise after the file's data changes the picture, as it can only if a decoder still wants blocks."""
    chance = random.Random(0)
    noise = [chance.randbytes(64).replace(b"\xff", b"") for _ in range(8)]
    # A decoder may be waiting for a restart marker, and only the right one of the eight makes it go on.
    tails = [some + bytes([0xFF, 0xD0 + number]) + some for number, some in enumerate(noise)]
    try:
        pictures = (Image.open(io.BytesIO(jpeg.tidy_copy(tail)), formats=["JPEG"]).tobytes() for tail in [b"", *tails])
        plain = next(pictures)
        return any(picture != plain for picture in pictures)
    except OSError as error:
        raise Refusal(f"corrupt: {error}") from None
