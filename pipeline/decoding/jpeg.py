"""Screening a JPEG from its markers, since the GPU's decoder accepts broken ones without a word."""

import re
import struct
import threading
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import simplejpeg

from pipeline.decoding import colour, exif
from pipeline.inputs import formats
from pipeline.items import Header, Refusal

SOS, EOI, APP1, APP2, APP14 = 0xDA, 0xD9, 0xE1, 0xE2, 0xEE
FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
HUFFMAN_FRAMES, PROGRESSIVE_FRAMES = {0xC0, 0xC1, 0xC2}, {0xC2, 0xC6, 0xCA, 0xCE}
BETWEEN_SCANS = {SOS, 0xC4, 0xCC, 0xDB, 0xDC, 0xDD, 0xFE, *range(0xE0, 0xF0)}
MAX_SEGMENTS = 10_000
MAX_SCANS = 500  # real files have about ten; each costs a pass over the whole picture
HOLE = 256  # this many zero bytes in a row may be a part that was never downloaded

# Sampling factors by component: gray, 4:4:4, 4:2:2 and 4:2:0.
PLAIN_SAMPLING = {b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}
PLAIN_SIDES = range(16, 16_385)  # the hardware decoder's largest side
PLAIN_PIXELS = 64_000_000  # larger ones stay out of GPU memory

SLACK = 32  # encoders often leave a few spare bytes
SCRATCH_BYTES = 8 << 20
_local = threading.local()
_IN_HEADER = "truncated: it ends inside its header"


def _scratch(size: int) -> np.ndarray:
    """Two rows of bytes. Each thread keeps its own, as fresh memory costs more in page faults than the search does."""
    if size > SCRATCH_BYTES:
        return np.empty((2, size), np.uint8)
    if not hasattr(_local, "scratch"):
        _local.scratch = np.empty((2, SCRATCH_BYTES), np.uint8)
    return _local.scratch[:, :size]


def markers(files: Sequence[bytes]) -> list[np.ndarray]:
    """Where each file has an FF that is not an escaped data byte (FF 00).

    Many files go through numpy at once, as each call hands the GIL to another reading thread.
    """
    starts = list(accumulate((len(data) + 1 for data in files), initial=0))
    joined, flags = _scratch(starts[-1])
    view = joined.data
    for data, start in zip(files, starts, strict=False):
        view[start : start + len(data)], view[start + len(data)] = data, 0
    flags = np.equal(joined[:-1], 0xFF, out=flags[:-1].view(bool))
    found = np.logical_and(flags, joined[1:], out=flags).nonzero()[0]
    codes = joined[found + 1]
    found = found[(codes & 0xF8 != 0xD0) & (codes != 0xFF)]  # restart markers and filler say nothing
    cuts = np.searchsorted(found, starts)
    found -= np.repeat(np.array(starts[:-1], np.intp), np.diff(cuts))
    return [found[first:last] for first, last in pairwise(cuts.tolist())]


def screen(data: bytes, marks: np.ndarray) -> Header:
    frame, kind, orientation, profile, adobe, tidy = b"", 0, 0, b"", b"", True
    at = 2
    for _ in range(MAX_SEGMENTS):
        if at + 4 > len(data):
            raise Refusal(_IN_HEADER)
        marker = data[at + 1]
        if data[at] != 0xFF or marker in (0, 0xFF):  # filler, which libjpeg skips
            at, tidy = data.find(b"\xff", at + 1) % (len(data) + 1), False
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if end > len(data):
            raise Refusal(_IN_HEADER)
        if marker == SOS:
            break
        if marker in FRAMES:
            tidy = tidy and not frame
            frame, kind = data[at + 4 : end], marker
        elif marker == APP1 and not orientation and data.startswith(b"Exif\0\0", at + 4):
            orientation = exif.orientation(data[at + 4 : end])
        elif marker == APP2 and data.startswith(b"ICC_PROFILE\0", at + 4):
            tidy = tidy and (bool(profile) or data[at + 16 : at + 17] == b"\1")
            profile += data[at + 18 : end]
        elif marker == APP14 and data.startswith(b"Adobe", at + 4):
            adobe = data[at + 15 : at + 16]  # its colour transform: 1 is YCbCr
        at = end
    else:
        raise Refusal("corrupt: no picture follows its header")
    if len(frame) < 9:
        raise Refusal("corrupt: it has no frame header")
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if not width or not height:
        raise Refusal("corrupt: its header gives it no size")
    formats.check_pixels(width, height)
    if components == 4 and not adobe:
        raise Refusal("unsupported format: CMYK that does not say whether its inks are inverted")

    scans, last = _scans(data, marks, at)
    # Too little data for so many pixels is suspect too: each 8x8 block takes at least one bit.
    if bytes(HOLE // 32) in data[end:last:32] or (last - end) * 8 < width * height // 64:
        check_data(data)
    plain = (
        tidy
        and kind in HUFFMAN_FRAMES
        and (kind not in PROGRESSIVE_FRAMES or _is_finished(scans, frame[6::3]))
        and bits == 8
        and frame[7::3] in PLAIN_SAMPLING
        and (components == 1 or (frame[6::3] in (b"\1\2\3", b"\0\1\2") and adobe in (b"", b"\1")))
        and width in PLAIN_SIDES
        and height in PLAIN_SIDES
        and width * height <= PLAIN_PIXELS
        and not (profile and colour.to_srgb(profile, "L" if components == 1 else "RGB"))
    )
    return Header("JPEG", width, height, orientation or 1, kind in PROGRESSIVE_FRAMES, plain)


def _scans(data: bytes, marks: np.ndarray, start: int) -> tuple[list[bytes], int]:
    """The header of each scan from `start` on, and where the end marker is. Thumbnails and trailers are no part."""
    resume, scans = start, list[bytes]()
    for at in marks.data:
        if at < resume:
            continue
        marker = data[at + 1]
        if marker == EOI:
            return scans, at
        if marker not in BETWEEN_SCANS:
            raise Refusal("corrupt: other data interrupts the picture")
        resume = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if marker == SOS:
            scans.append(data[at + 4 : resume])
            if len(scans) > MAX_SCANS:
                raise Refusal(f"too large: more than {MAX_SCANS} scans")
    raise Refusal("truncated: it has no end marker")


def _is_finished(scans: list[bytes], components: bytes) -> bool:
    """Whether progressive scans bring every coefficient to its last bit, and the last of them adds only detail.

    A file that was cut and given an end marker fails this, unless the cut is in that last scan. Counting
    the blocks would find that too, but costs as much as decoding.
    """
    if any(len(scan) < 6 for scan in scans):
        return False
    # A header is: a count, that many components with their tables, the first and last coefficient, two bit positions.
    finished = sum(scan[0] * (scan[-2] - scan[-3] + 1) for scan in scans if scan[-1] & 0x0F == 0)
    component, first, refines = scans[-1][1], scans[-1][-3], scans[-1][-1] >> 4
    return finished == 64 * len(components) and (refines > 0 or first > (component == components[0]))


def check_data(data: bytes, plain: bool = False) -> None:
    """Decode every block, at an eighth of the size, and refuse the file if libjpeg finds data missing or wrong."""
    try:
        inks = not plain and simplejpeg.decode_jpeg_header(data, strict=False)[2] in ("CMYK", "YCCK")
        simplejpeg.decode_jpeg(data, "CMYK" if inks else "GRAY", min_height=1, min_width=1, strict=True)
    except (ValueError, KeyError) as error:
        message = str(error)
        if "nsufficient memory" in message:
            raise MemoryError(message) from None
        if "remature end" in message:
            raise Refusal("truncated: its data ends before the picture does") from None
        # Errors other than "Corrupt" are for the decoder to meet.
        if message.startswith("Corrupt") and "ICC" not in message and not _is_padding(data, message):
            raise Refusal(f"corrupt: {message.partition(': ')[2]}") from None


def _is_padding(data: bytes, message: str) -> bool:
    """Whether bytes that libjpeg did not need are an encoder's filler, and no sign that decoding went astray."""
    if not (spare := re.search(r"(\d+) extraneous bytes before marker 0x(..)", message)):
        return False
    count, marker = int(spare[1]), int(spare[2], 16)
    if count < SLACK or marker in FRAMES or marker >= 0xDB:  # those markers belong to the header
        return True
    # Cameras pad with zeros up to the end marker. Had the decoder used the zeros, they would be missing data.
    body = data[: data.rfind(bytes([0xFF, marker]))]
    return abs(len(body) - len(body.rstrip(b"\0")) - count) < SLACK
