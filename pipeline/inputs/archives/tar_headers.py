"""Tar members as a stream. The standard library's reader takes longer over a header than we do over an image."""

import errno
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.inputs.archives.member import CUT_OFF
from pipeline.items import WHOLE, Refusal, Span

BLOCK = 512
END_MARK = 2 * BLOCK  # of zeros. More follow, to fill the last record.
USUAL_RECORD = 20 * BLOCK
# The blocking factors that people choose. With any factor allowed, any run of zeros would pass as padding.
_FACTORS = [1, 20, 40, 100, 126, 200, 400, 500, 1000, 2000, 4000, 10_000, *(2**power for power in range(5, 17))]

# A header's type flag.
REGULAR_KINDS = b"0\x007"
FOLDER_AND_LABEL_KINDS = b"5DV"
HARD_LINK, SYMBOLIC_LINK, SPARSE = b"1", b"2", b"S"
PAX, GLOBAL_PAX, LONG_NAME, LONG_LINK = b"x", b"g", b"L", b"K"
HOLE = b"hole"  # no flag of tar's: zeros where members should be

_EMPTY = bytes(BLOCK)
_MAX_EXTENSION = 1 << 20
_MAX_OFFSET = 2**62  # a damaged size must not overflow a seek
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|linkpath|size)=([^\n]*)")
DAMAGED_HEADER = "corrupt: the archive has a damaged header, and nothing after it can be found"


class Member(NamedTuple):
    """What a member's headers say."""

    name: bytes
    size: int
    kind: bytes
    link: bytes
    end: int = 0  # where the next member's headers begin


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:], "big") if field[0] == 0x80 else int(field.partition(b"\0")[0].strip() or b"0", 8)


def _padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _parse(header: bytes) -> Member:
    try:
        size, checksum = _number(header[124:136]), _number(header[148:156])
    except ValueError:
        size = checksum = -1
    # The low half of Adler-32 is one plus the sum of the bytes. Tar counts its checksum field as spaces.
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * 32
    if size < 0 or (total - checksum) % 65521:
        raise Refusal(DAMAGED_HEADER)
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return Member(name, size, header[156:157], header[157:257].partition(b"\0")[0] if header[157] else b"")


class Headers:
    """Walks a tar, or several that were concatenated."""

    def __init__(self, stream: io.BufferedReader, span: Span = WHOLE, can_seek_back: bool = True) -> None:
        self._stream, self._span, self._can_seek_back = stream, span, can_seek_back
        self._tar_start = None if span.start else 0  # where the current one of the concatenated tars began, if known

    def __iter__(self) -> Iterator[Member]:
        """The caller may read each member's data from the stream. Raises Refusal where the archive breaks."""
        stream = self._stream
        at, stop = self._span
        extra: dict[bytes, bytes] = {}
        stream.seek(min(at, _MAX_OFFSET))
        while len(header := stream.read(BLOCK)) == BLOCK:
            if header == _EMPTY:
                zeros_start, at = at, _skip_zeros(stream)
                is_last = not stream.peek(1)
                if extra or not self._ends_a_tar(zeros_start, at, is_last):
                    yield Member(b"", at - zeros_start, HOLE, b"", at)
                if is_last:
                    return
                if at % BLOCK:
                    raise Refusal(DAMAGED_HEADER)
                extra = {}
                stream.seek(at)
                continue
            at += BLOCK
            member = _parse(header)
            if member.kind in (PAX, LONG_NAME, LONG_LINK) and member.size <= _MAX_EXTENSION:
                data = stream.read(member.size)
                if member.kind != PAX:
                    extra[b"path" if member.kind == LONG_NAME else b"linkpath"] = data.partition(b"\0")[0]
                elif b"path=" in data or b"size=" in data:
                    extra.update(_PAX_FIELD.findall(data))
            elif member.kind != GLOBAL_PAX:
                if extra:
                    member = _extended(member, extra)
                    extra = {}
                yield member._replace(end=at + _padded(member.size))
            at += _padded(member.size)
            if stop is not None and at >= stop:
                return
            stream.seek(min(at, _MAX_OFFSET))
        raise Refusal(CUT_OFF)

    def _ends_a_tar(self, start: int, end: int, is_last: bool) -> bool:
        """Whether these zeros are an end mark and its padding, as opposed to members that were never written."""
        zeros = end - start
        is_long = zeros >= END_MARK + USUAL_RECORD
        if is_last and not is_long:
            return True
        if is_long and (start == 0 or self._follows_zeros(start)):  # never begun, or stopped inside a member
            return False
        if _fills_a_record(zeros, end) or _fills_a_record(zeros, end - self._find_tar_start()):
            self._tar_start = end
            return True
        return False

    def _follows_zeros(self, place: int) -> bool:
        if not self._can_seek_back:
            return False
        self._stream.seek(place - BLOCK)
        return self._stream.read(BLOCK) == _EMPTY

    def _find_tar_start(self) -> int:
        if self._tar_start is None:  # it lies before this span
            before = Headers(self._stream, Span(0, self._span.start))
            for _ in before:
                pass
            self._tar_start = before._tar_start or 0
        return self._tar_start


def _extended(member: Member, extra: dict[bytes, bytes]) -> Member:
    size = int(extra[b"size"]) if extra.get(b"size", b"").isdigit() else member.size
    return Member(extra.get(b"path", member.name), size, member.kind, extra.get(b"linkpath", member.link))


def _fills_a_record(zeros: int, tar_bytes: int) -> bool:
    records = (factor * BLOCK for factor in _FACTORS)
    return any(tar_bytes % record == 0 and END_MARK <= zeros < END_MARK + record for record in records)


def _skip_zeros(stream: io.BufferedReader) -> int:
    """Go to the next byte that is not zero, or to the end, and say where that is."""
    while (ahead := stream.peek(1)) and ahead == bytes(len(ahead)):
        stream.read(len(ahead))
        _skip_sparse_hole(stream)
    stream.read(len(ahead) - len(ahead.lstrip(b"\0")))
    return stream.tell()


def _skip_sparse_hole(stream: io.BufferedReader) -> None:
    if isinstance(stream.raw, io.FileIO):
        try:
            stream.seek(stream.tell(), os.SEEK_DATA)
        except OSError as error:  # any other error says that this file system knows no holes
            if error.errno == errno.ENXIO:
                stream.seek(0, os.SEEK_END)
