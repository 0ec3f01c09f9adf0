"""A JPEG's structure, read from its markers, since the GPU's decoder accepts broken ones without a word."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.decoding import colour, exif
from pipeline.decoding.zeros import HOLE
from pipeline.inputs import formats
from pipeline.items import Header, Refusal

START, END = b"\xff\xd8", b"\xff\xd9"
HUFFMAN_TABLES, ARITHMETIC_TABLES, QUANTISATION_TABLES, RESTART_INTERVAL = 0xC4, 0xCC, 0xDB, 0xDD
SCAN, END_OF_IMAGE, LINE_COUNT, COMMENT = 0xDA, 0xD9, 0xDC, 0xFE
JFIF, EXIF, ICC, ADOBE = 0xE0, 0xE1, 0xE2, 0xEE
TABLES = {HUFFMAN_TABLES, ARITHMETIC_TABLES, QUANTISATION_TABLES, RESTART_INTERVAL}
FRAMES = {*range(0xC0, 0xD0)} - {HUFFMAN_TABLES, 0xC8, ARITHMETIC_TABLES}
HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}
SEQUENTIAL_FRAMES = {0xC0, 0xC1}
PROGRESSIVE_FRAMES = {0xC2, 0xC6}
ARITHMETIC_FRAMES = {frame for frame in FRAMES if frame > 0xC8}
BETWEEN_SCANS = {SCAN, *TABLES, LINE_COUNT, COMMENT, *range(0xE0, 0xF0)}
NO_SEGMENT = {0x00, 0x01, 0xFF, *range(0xD0, 0xD8)}  # an FF with one of these after it is filler
PLAIN_JFIF = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
ADOBE_UP_TO_TRANSFORM = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0"

NO_END = "truncated: it has no end marker"
MAX_SEGMENTS = 10_000
MAX_SCANS = 500  # real files have about ten; each costs a pass over the whole picture

# Sampling factors by component: gray, 4:4:4, 4:2:2 and 4:2:0.
PLAIN_SAMPLING = {b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}
PLAIN_SIDES = range(16, 16_385)  # the hardware decoder's largest side
PLAIN_PIXELS = 64_000_000  # larger ones stay out of GPU memory
PLAIN_BYTES = 48 << 20


class Scan(NamedTuple):
    """One pass over the picture."""

    header: bytes  # a count, each component with its tables, the first and last coefficient, two bit positions
    start: int  # where its coded data lies in the file
    end: int


@dataclass(slots=True)
class Jpeg:
    """A file that has been taken apart."""

    data: bytes
    # A copy in pieces, with only what a decoder needs and no end marker. It has none of the quirks that
    # libjpeg warns of, so that its one warning is left for damage.
    tidy: list[bytes | memoryview] = field(default_factory=list)
    frame_place: int = 0  # of the frame header in `tidy`
    kind: int = 0  # the frame's marker
    bits: int = 0
    width: int = 0
    height: int = 0
    components: bytes = b""  # for each: its name, sampling factors and quantisation table
    scans: list[Scan] = field(default_factory=list)
    huffman_tables: bytes = b""
    quantisation_tables: bytes = b""
    restart_interval: int = 0
    restarts: bytes = b""  # the second byte of each restart marker
    last_restart: int = 0  # where the last of them is
    orientation: int = 0
    profile_parts: list[bytes] = field(default_factory=list)  # each begins with its number and their count
    adobe_transform: bytes = b""  # 1 is YCbCr

    @property
    def progressive(self) -> bool:
        return self.kind in PROGRESSIVE_FRAMES

    @property
    def profile(self) -> bytes:
        return b"".join(part[2:] for part in sorted(self.profile_parts))

    def tidy_copy(self, tail: bytes = b"") -> bytes:
        return b"".join([*self.tidy, tail, END])

    def resized_frame(self, width: int, height: int) -> bytes:
        frame = self.tidy[self.frame_place]
        return b"".join([frame[:5], struct.pack(">HH", height, width), frame[9:]])

    def may_have_a_hole(self) -> bool:
        first, last = self.scans[0].start, self.scans[-1].end
        return HOLE[::32] in self.data[first:last:32]


def screen(data: bytes) -> Header:
    jpeg = parse(data)
    plain = jpeg if _is_plain(jpeg) else None
    return Header("JPEG", jpeg.width, jpeg.height, jpeg.orientation or 1, jpeg.progressive, plain=plain)


def parse(data: bytes) -> Jpeg:
    """Raises Refusal unless the file has a frame, every scan of it, and an end."""
    data = _without_trailer(data)
    jpeg = Jpeg(data, [START])
    marks: np.ndarray | None = None
    at = len(START)
    for _ in range(MAX_SEGMENTS):
        if at + 2 > len(data):
            raise _truncated(jpeg)
        marker = data[at + 1]
        if data[at] != 0xFF or marker in NO_SEGMENT:
            at = data.find(b"\xff", at + 1) % (len(data) + 1)
            continue
        if marker == END_OF_IMAGE:
            _check_scans(jpeg)
            return jpeg
        if jpeg.scans and marker not in BETWEEN_SCANS:
            raise Refusal("corrupt: other data interrupts the picture")
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if max(end, at + 4) > len(data):
            raise _truncated(jpeg)
        if marker == SCAN:
            marks = _find_markers(jpeg, end) if marks is None else marks
            place = marks.searchsorted(end)
            if place == len(marks):
                raise Refusal(NO_END)
            following = int(marks[place])
            _add_scan(jpeg, data[at:end], end, following)
            at = following
        else:
            _add_segment(jpeg, marker, at, end)
            at = end
    raise Refusal("corrupt: no picture follows its header")


def _truncated(jpeg: Jpeg) -> Refusal:
    return Refusal(NO_END if jpeg.scans else "truncated: it ends inside its header")


def _without_trailer(data: bytes) -> bytes:
    """Some Samsung panoramas have no end marker. The index at the end of their trailer says where it belongs."""
    index = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    if not data.endswith(b"SEFT") or index < 0 or not data.startswith(b"SEFH", index):
        return data
    entries = data[index + 12 : -8]
    distances = [distance for _, distance, _ in struct.iter_unpack("<III", entries[: len(entries) // 12 * 12])]
    trailer = max(0, index - max(distances, default=0))
    return data if data.endswith(END, 0, trailer) else data[:trailer] + END


def _find_markers(jpeg: Jpeg, start: int) -> np.ndarray:
    """Where the markers are from `start` on. Those for restarts are not given, but noted in `jpeg`."""
    coded = np.frombuffer(jpeg.data, np.uint8, offset=start)
    is_marker = coded[:-1] == 0xFF
    is_marker &= coded[1:] != 0  # FF 00 is how coded data writes the byte FF
    first = start + int(is_marker.argmax()) if len(is_marker) else start
    if jpeg.data.startswith(END, first):  # most files, for which listing every marker would take five times as long
        return np.array([first])
    places = is_marker.nonzero()[0]
    codes = coded[places + 1]
    places += start
    is_restart = codes & 0xF8 == 0xD0
    others = places[~is_restart & (codes != 0xFF)]
    in_first_scan = is_restart & (places < others[:1].sum())
    jpeg.restarts = codes[in_first_scan].tobytes()
    jpeg.last_restart = int(places[in_first_scan].max(initial=0))
    return others


def _add_segment(jpeg: Jpeg, marker: int, start: int, end: int) -> None:
    data, body = jpeg.data, start + 4
    if marker in TABLES:
        jpeg.tidy.append(data[start:end])
        if marker == HUFFMAN_TABLES:
            jpeg.huffman_tables += data[body:end]
        elif marker == QUANTISATION_TABLES:
            jpeg.quantisation_tables += data[body:end]
        elif marker == RESTART_INTERVAL:
            jpeg.restart_interval = int.from_bytes(data[body:end], "big")
    elif jpeg.scans:  # decoders take metadata from the header alone
        return
    elif marker in FRAMES:
        _add_frame(jpeg, marker, data[start:end])
    elif marker == JFIF and data.startswith(b"JFIF\0", body):
        jpeg.tidy.append(PLAIN_JFIF)
    elif marker == EXIF and not jpeg.orientation and data.startswith(b"Exif\0\0", body):
        jpeg.orientation = exif.orientation(data[body:end])
    elif marker == ICC and data.startswith(b"ICC_PROFILE\0", body):
        jpeg.profile_parts.append(data[body + 12 : end])
    elif marker == ADOBE and data.startswith(b"Adobe", body):
        jpeg.adobe_transform = data[body + 11 : min(end, body + 12)]


def _add_frame(jpeg: Jpeg, marker: int, segment: bytes) -> None:
    if jpeg.kind:
        raise Refusal("corrupt: it has two frame headers")
    if marker in ARITHMETIC_FRAMES:  # no browser shows these, and libjpeg cannot tell when they are cut
        raise Refusal("unsupported format: JPEG with arithmetic coding")
    if len(segment) < 13 or len(segment) != 10 + 3 * segment[9]:
        raise Refusal("corrupt: its frame header is unreadable")
    jpeg.kind = marker
    jpeg.bits, jpeg.height, jpeg.width = struct.unpack_from(">BHH", segment, 4)
    jpeg.components = segment[10:]
    jpeg.frame_place = len(jpeg.tidy)
    jpeg.tidy.append(segment)
    if not jpeg.width or not jpeg.height:
        raise Refusal("corrupt: its header gives it no size")
    formats.check_pixels(jpeg.width, jpeg.height)


def _add_scan(jpeg: Jpeg, segment: bytes, start: int, end: int) -> None:
    if not jpeg.kind:
        raise Refusal("corrupt: it has no frame header")
    if len(segment) < 10 or len(segment) != 8 + 2 * segment[4]:
        raise Refusal("corrupt: a scan's header is unreadable")
    if len(jpeg.scans) == MAX_SCANS:
        raise Refusal(f"too large: more than {MAX_SCANS} scans")
    if jpeg.kind in SEQUENTIAL_FRAMES:  # all coefficients and all bits, whatever the file says
        segment = segment[:-3] + b"\0\x3f\0"
    if jpeg.data[end - 1] == 0xFF:  # filler before the marker
        end = start + len(jpeg.data[start:end].rstrip(b"\xff"))
    if jpeg.adobe_transform and not jpeg.scans:
        # libjpeg takes any transform but none for the usual one, YCCK or YCbCr, and warns if it is not.
        usual = b"\2" if len(jpeg.components) == 12 else b"\1"
        jpeg.tidy.append(ADOBE_UP_TO_TRANSFORM + (b"\0" if jpeg.adobe_transform == b"\0" else usual))
    jpeg.scans.append(Scan(segment[4:], start, end))
    jpeg.tidy += segment, memoryview(jpeg.data)[start:end]


def _check_scans(jpeg: Jpeg) -> None:
    if not jpeg.scans:
        raise _truncated(jpeg)
    count = len(jpeg.components) // 3
    if count == 4 and not jpeg.adobe_transform:
        raise Refusal("unsupported format: CMYK that does not say whether its inks are inverted")
    if jpeg.progressive:
        # libjpeg says nothing of a file that was cut between two scans.
        to_last_bit = [scan.header for scan in jpeg.scans if scan.header[-1] & 0x0F == 0]
        finished = sum(header[0] * (header[-2] - header[-3] + 1) for header in to_last_bit) >= 64 * count
    else:
        finished = sum(scan.header[0] for scan in jpeg.scans) >= count
    if not finished:
        raise Refusal("truncated: its last scans are missing")


def _is_plain(jpeg: Jpeg) -> bool:
    """Whether DALI decodes it as Pillow would."""
    names, sampling = jpeg.components[0::3], jpeg.components[1::3]
    gray = len(names) == 1
    return (
        jpeg.kind in HUFFMAN_FRAMES
        and jpeg.bits == 8
        and bool(jpeg.huffman_tables)
        and (_ends_with_detail(jpeg) if jpeg.progressive else len(jpeg.scans) == 1)
        and sampling in PLAIN_SAMPLING
        and (gray or (names in (b"\1\2\3", b"\0\1\2") and jpeg.adobe_transform in (b"", b"\1")))
        and jpeg.width in PLAIN_SIDES
        and jpeg.height in PLAIN_SIDES
        and jpeg.width * jpeg.height <= PLAIN_PIXELS
        and len(jpeg.data) <= PLAIN_BYTES
        and not _needs_colour_conversion(jpeg, "L" if gray else "RGB")
    )


def _ends_with_detail(jpeg: Jpeg) -> bool:
    """Whether a progressive file's last scan adds only fine detail. On a GPU nothing can tell that it was cut."""
    header = jpeg.scans[-1].header
    refines, first_coefficient = header[-1] >> 4, header[-3]
    is_brightness = header[1] == jpeg.components[0]
    return refines > 0 or first_coefficient > (1 if is_brightness else 0)


def _needs_colour_conversion(jpeg: Jpeg, mode: str) -> bool:
    return bool(jpeg.profile_parts and colour.to_srgb(jpeg.profile, mode))
