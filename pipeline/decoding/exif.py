"""The first directory of EXIF data or of a TIFF file, read some thirty times faster than by a full parser."""

import struct
from collections.abc import Iterator
from contextlib import suppress

ORIENTATION = 0x0112
# What makes each orientation upright: (swap the axes first, mirror top to bottom, mirror left to right).
UPRIGHT = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def tags(exif: bytes) -> Iterator[tuple[int, int]]:
    """Each tag with its value, which is right only if that is one whole number. They end where the data is damaged."""
    start = 0
    while exif.startswith(b"Exif\0\0", start):
        start += 6
    if (order := {b"II": "<", b"MM": ">"}.get(exif[start : start + 2])) is None:
        return
    with suppress(struct.error):
        directory = start + struct.unpack_from(order + "I", exif, start + 4)[0]
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            yield tag, struct.unpack_from(order + ("I" if kind in (4, 9) else "H"), exif, entry + 8)[0]


def orientation(exif: bytes) -> int:
    """1 (as stored) when the tag is absent or unreadable, as browsers have it."""
    value = next((value for tag, value in tags(exif) if tag == ORIENTATION), 1)
    return value if value in UPRIGHT else 1
