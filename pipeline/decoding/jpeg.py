"""Parsing a JPEG's segments and checking that none is missing. The GPU's decoder accepts broken files silently."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.decoding import exif, markers
from pipeline.inputs import formats
from pipeline.items import Refusal

START = b"\xff\xd8"
END = b"\xff\xd9"
NO_END = "truncated: it has no end marker"
MAX_SEGMENTS = 10_000
MAX_SCANS = 500  # real files have about ten; each costs a pass over the whole picture
COEFFICIENTS = 64  # in a block

# Counts of components.
GRAY = 1
COLOUR = 3
CMYK = 4

# The colour transforms that an Adobe segment can name.
ADOBE_NONE = b"\0"
ADOBE_YCBCR = b"\1"
ADOBE_YCCK = b"\2"

# A segment is a marker, two bytes of length, and a body. These offsets count from the marker.
_MARKER_BYTES = 2
_BODY = 4
_FRAME_SIZE = slice(5, 9)  # the height and the width
_FRAME_COMPONENT_COUNT = 9
_FRAME_COMPONENTS = 10  # three bytes each: an id, the sampling factors, and a quantisation table
_ADOBE_TRANSFORM = 15

_ICC_PREFIX = b"ICC_PROFILE\0"
_ALL_COEFFICIENTS_AND_BITS = b"\0\x3f\0"  # as the end of a scan's header
_STANDARD_JFIF_SEGMENT = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
_ADOBE_SEGMENT_UP_TO_TRANSFORM = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0"


class Scan(NamedTuple):
    """One pass over the picture: the body of its header, and where its coded data lies in the file."""

    header: bytes  # a count, each component with its tables, the first and last coefficient, two bit positions
    start: int
    end: int

    @property
    def component_ids(self) -> bytes:
        return self.header[1:-3:2]

    @property
    def table_selectors(self) -> bytes:
        """For each component, the numbers of its DC and AC Huffman tables, in four bits each."""
        return self.header[2:-3:2]

    @property
    def first_coefficient(self) -> int:
        return self.header[-3]

    @property
    def coefficient_count(self) -> int:
        return self.header[-2] - self.first_coefficient + 1

    @property
    def is_refinement(self) -> bool:
        """Whether it adds a bit to coefficients that an earlier scan began."""
        return self.header[-1] >> 4 > 0

    @property
    def has_last_bit(self) -> bool:
        return self.header[-1] & 0x0F == 0


@dataclass(slots=True)
class Jpeg:
    """A parsed JPEG file."""

    data: bytes
    # A clean copy in pieces, with only what a decoder needs and no end marker. It has none of the quirks that
    # libjpeg warns of, so that its one warning is left for damage.
    pieces: list[bytes | memoryview] = field(default_factory=list)
    frame_index: int = 0  # of the frame header in `pieces`
    frame_marker: int = 0
    bits: int = 0
    width: int = 0
    height: int = 0
    component_ids: bytes = b""
    sampling: bytes = b""  # for each component, its blocks across and down in a unit, in four bits each
    first_quantisation_table: int = 0  # the number of the one for the first component, which is brightness
    scans: list[Scan] = field(default_factory=list)
    huffman_tables: bytes = b""
    quantisation_tables: bytes = b""
    restart_interval: int = 0
    restarts: bytes = b""  # the code of each restart marker in the first scan
    last_restart: int = 0  # where the last of them is
    orientation: int = 0  # 0 if it has no EXIF data
    profile_parts: list[bytes] = field(default_factory=list)  # each begins with its number and their count
    adobe_transform: bytes = b""  # empty if it has no Adobe segment

    @property
    def progressive(self) -> bool:
        return self.frame_marker in markers.PROGRESSIVE_FRAMES

    @property
    def profile(self) -> bytes:
        return b"".join(part[2:] for part in sorted(self.profile_parts))

    def clean_copy(self, extra_data: bytes = b"") -> bytes:
        return b"".join([*self.pieces, extra_data, END])

    def pieces_with_size(self, width: int, height: int) -> list[bytes | memoryview]:
        """A copy of `pieces` whose frame header gives another size."""
        frame = bytearray(self.pieces[self.frame_index])
        frame[_FRAME_SIZE] = struct.pack(">HH", height, width)
        pieces = list(self.pieces)
        pieces[self.frame_index] = bytes(frame)
        return pieces


def parse(data: bytes) -> Jpeg:
    """Raises Refusal unless the file has a frame, every scan of it, and an end marker."""
    data = _without_samsung_trailer(data)
    jpeg = Jpeg(data, [START])
    marker_positions: np.ndarray | None = None  # from the first scan on
    position = len(START)
    for _ in range(MAX_SEGMENTS):
        if position + _MARKER_BYTES > len(data):
            raise _truncated(jpeg)
        marker = data[position + 1]
        if data[position] != markers.PREFIX or marker in markers.WITHOUT_SEGMENT:  # stray bytes
            position = data.find(markers.PREFIX, position + 1)
            if position < 0:
                raise _truncated(jpeg)
            continue
        if marker == markers.END_OF_IMAGE:
            _check_scans(jpeg)
            return jpeg
        if jpeg.scans and marker not in markers.ALLOWED_BETWEEN_SCANS:
            raise Refusal("corrupt: other data interrupts the picture")

        length = int.from_bytes(data[position + _MARKER_BYTES : position + _BODY], "big")
        end = position + _MARKER_BYTES + length
        if max(end, position + _BODY) > len(data):
            raise _truncated(jpeg)
        if marker != markers.SCAN:
            _add_segment(jpeg, marker, position, end)
            position = end
            continue

        if marker_positions is None:
            marker_positions = _find_markers_and_note_restarts(jpeg, end)
        next_marker = marker_positions.searchsorted(end)
        if next_marker == len(marker_positions):
            raise Refusal(NO_END)
        data_end = int(marker_positions[next_marker])
        _add_scan(jpeg, data[position:end], end, data_end)
        position = data_end
    raise Refusal("corrupt: no picture follows its header")


def _truncated(jpeg: Jpeg) -> Refusal:
    return Refusal(NO_END if jpeg.scans else "truncated: it ends inside its header")


def _without_samsung_trailer(data: bytes) -> bytes:
    """Some Samsung panoramas have no end marker. The index at the end of their trailer says where it belongs."""
    if not data.endswith(b"SEFT"):
        return data
    index_end = len(data) - 8  # the index's length and SEFT follow it
    index_start = index_end - int.from_bytes(data[index_end : index_end + 4], "little")
    if index_start < 0 or not data.startswith(b"SEFH", index_start):
        return data
    entry = struct.Struct("<III")  # a type, how far before the index its data begins, and a length
    entry_starts = range(index_start + 12, index_end - entry.size + 1, entry.size)  # after SEFH, a version, a count
    distances = [entry.unpack_from(data, start)[1] for start in entry_starts]
    trailer_start = max(0, index_start - max(distances, default=0))
    return data if data.endswith(END, 0, trailer_start) else data[:trailer_start] + END


def _find_markers_and_note_restarts(jpeg: Jpeg, start: int) -> np.ndarray:
    """The positions of the markers from `start` on, except for restart markers, which are noted in `jpeg`."""
    coded = np.frombuffer(jpeg.data, np.uint8, offset=start)
    is_marker = coded[:-1] == markers.PREFIX
    is_marker &= coded[1:] != 0  # FF 00 is how coded data writes the byte FF
    first = start + int(is_marker.argmax()) if len(is_marker) else start
    if jpeg.data.startswith(END, first):  # most files, for which listing every marker would take five times as long
        return np.array([first])

    offsets = np.flatnonzero(is_marker)
    codes = coded[offsets + 1]
    positions = offsets + start
    is_restart = (codes >= markers.RESTARTS[0]) & (codes <= markers.RESTARTS[-1])
    is_filler = codes == markers.PREFIX
    others = positions[~is_restart & ~is_filler]
    first_scan_end = others[0] if len(others) else 0
    is_first_scans_restart = is_restart & (positions < first_scan_end)
    jpeg.restarts = codes[is_first_scans_restart].tobytes()
    jpeg.last_restart = int(positions[is_first_scans_restart].max(initial=0))
    return others


def _add_segment(jpeg: Jpeg, marker: int, start: int, end: int) -> None:
    data = jpeg.data
    body = start + _BODY
    if marker in markers.TABLES:
        jpeg.pieces.append(data[start:end])
        if marker == markers.HUFFMAN_TABLES:
            jpeg.huffman_tables += data[body:end]
        elif marker == markers.QUANTISATION_TABLES:
            jpeg.quantisation_tables += data[body:end]
        elif marker == markers.RESTART_INTERVAL:
            jpeg.restart_interval = int.from_bytes(data[body:end], "big")
    elif jpeg.scans:  # decoders take metadata from the header alone
        return
    elif marker in markers.FRAMES:
        _add_frame(jpeg, marker, data[start:end])
    elif marker == markers.JFIF and data.startswith(b"JFIF\0", body):
        jpeg.pieces.append(_STANDARD_JFIF_SEGMENT)
    elif marker == markers.EXIF and not jpeg.orientation and data.startswith(exif.PREFIX, body):
        jpeg.orientation = exif.orientation(data[body:end])
    elif marker == markers.ICC_PROFILE and data.startswith(_ICC_PREFIX, body):
        jpeg.profile_parts.append(data[body + len(_ICC_PREFIX) : end])
    elif marker == markers.ADOBE and data.startswith(b"Adobe", body):
        jpeg.adobe_transform = data[start + _ADOBE_TRANSFORM : end][:1]


def _add_frame(jpeg: Jpeg, marker: int, segment: bytes) -> None:
    if jpeg.frame_marker:
        raise Refusal("corrupt: it has two frame headers")
    if marker in markers.ARITHMETIC_FRAMES:  # no browser shows these, and libjpeg cannot tell when they are cut
        raise Refusal("unsupported format: JPEG with arithmetic coding")
    components = segment[_FRAME_COMPONENTS:]
    if not components or len(components) != 3 * segment[_FRAME_COMPONENT_COUNT]:
        raise Refusal("corrupt: its frame header is unreadable")
    jpeg.frame_marker = marker
    jpeg.bits, jpeg.height, jpeg.width = struct.unpack_from(">BHH", segment, _BODY)
    jpeg.component_ids = components[0::3]
    jpeg.sampling = components[1::3]
    jpeg.first_quantisation_table = components[2]
    jpeg.frame_index = len(jpeg.pieces)
    jpeg.pieces.append(segment)
    if not jpeg.width or not jpeg.height:
        raise Refusal("corrupt: its header gives it no size")
    formats.check_pixels(jpeg.width, jpeg.height)


def _add_scan(jpeg: Jpeg, segment: bytes, data_start: int, data_end: int) -> None:
    if not jpeg.frame_marker:
        raise Refusal("corrupt: it has no frame header")
    component_count = segment[_BODY] if len(segment) > _BODY else 0
    expected_bytes = _BODY + 1 + 2 * component_count + 3  # as `Scan.header` lists them
    if not component_count or len(segment) != expected_bytes:
        raise Refusal("corrupt: a scan's header is unreadable")
    if len(jpeg.scans) == MAX_SCANS:
        raise Refusal(f"too large: more than {MAX_SCANS} scans")

    if jpeg.frame_marker in markers.SEQUENTIAL_FRAMES:  # whatever the file says
        segment = segment[:-3] + _ALL_COEFFICIENTS_AND_BITS
    if jpeg.data[data_end - 1] == markers.PREFIX:  # filler before the next marker
        data_end = data_start + len(jpeg.data[data_start:data_end].rstrip(b"\xff"))
    if jpeg.adobe_transform and not jpeg.scans:
        jpeg.pieces.append(_ADOBE_SEGMENT_UP_TO_TRANSFORM + _standard_adobe_transform(jpeg))
    jpeg.scans.append(Scan(segment[_BODY:], data_start, data_end))
    jpeg.pieces += [segment, memoryview(jpeg.data)[data_start:data_end]]


def _standard_adobe_transform(jpeg: Jpeg) -> bytes:
    """libjpeg takes any transform but none for the usual one, YCCK or YCbCr, and warns if it is not."""
    if jpeg.adobe_transform == ADOBE_NONE:
        return ADOBE_NONE
    return ADOBE_YCCK if len(jpeg.component_ids) == CMYK else ADOBE_YCBCR


def _check_scans(jpeg: Jpeg) -> None:
    if not jpeg.scans:
        raise _truncated(jpeg)
    component_count = len(jpeg.component_ids)
    if component_count == CMYK and not jpeg.adobe_transform:
        raise Refusal("unsupported format: CMYK that does not say whether its inks are inverted")
    if jpeg.progressive:  # libjpeg says nothing of a file that was cut between two scans
        finished = sum(len(scan.component_ids) * scan.coefficient_count for scan in jpeg.scans if scan.has_last_bit)
        is_complete = finished >= COEFFICIENTS * component_count
    else:
        is_complete = sum(len(scan.component_ids) for scan in jpeg.scans) >= component_count
    if not is_complete:
        raise Refusal("truncated: its last scans are missing")
