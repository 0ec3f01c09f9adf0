"""Parsing the headers of a tar. Unlike `tarfile`, it tells the archive's end from members that are missing."""

import errno
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.inputs.archives.damage import CUT_OFF
from pipeline.items import WHOLE, Refusal, Span

BLOCK = 512  # bytes. A header is one block, and a member's data is padded to whole blocks.
END_MARK = 2 * BLOCK  # bytes of zeros. More follow, to fill the last record.
USUAL_RECORD = 20 * BLOCK
# The blocks in a record, as people choose them. With any number allowed, any run of zeros would pass as padding.
BLOCKING_FACTORS = [1, 20, 40, 100, 126, 200, 400, 500, 1000, 2000, 4000, 10_000, *(2**power for power in range(5, 17))]
DAMAGED_HEADER = "corrupt: the archive has a damaged header, and nothing after it can be found"

# The kinds of member, as a header's type flag gives them.
FILE = b"0"
OLD_STYLE_FILE = b"\0"
CONTIGUOUS_FILE = b"7"
HARD_LINK = b"1"
SYMBOLIC_LINK = b"2"
FOLDER = b"5"
GNU_FOLDER_LISTING = b"D"
GNU_VOLUME_LABEL = b"V"
GNU_SPARSE_FILE = b"S"
GNU_LONG_NAME = b"L"
GNU_LONG_LINK = b"K"
PAX_HEADER = b"x"
PAX_GLOBAL_HEADER = b"g"
ZEROS = b"zeros"  # not one of tar's flags: a run of zeros where members should be

FILE_KINDS = {FILE, OLD_STYLE_FILE, CONTIGUOUS_FILE}
LINK_KINDS = {HARD_LINK, SYMBOLIC_LINK}
FOLDER_AND_LABEL_KINDS = {FOLDER, GNU_FOLDER_LISTING, GNU_VOLUME_LABEL}
EXTENSION_KINDS = {PAX_HEADER, GNU_LONG_NAME, GNU_LONG_LINK}  # their data overrides fields of the next header

# The fields of a header.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = slice(156, 157)
_LINK_TARGET = slice(157, 257)
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)

_POSIX_MAGIC = b"ustar\0"  # GNU tar has another, and keeps times where the name's prefix would be
_BINARY_NUMBER = 0x80  # as a field's first byte
_BLANK_CHECKSUM = 8 * ord(" ")
_ADLER_MODULUS = 65521
_ZERO_BLOCK = bytes(BLOCK)
_MAX_EXTENSION_BYTES = 1 << 20
_MAX_OFFSET = 2**62  # a damaged size must not overflow a seek

# The PAX records that are used.
_PAX_NAME = b"path"
_PAX_LINK_TARGET = b"linkpath"
_PAX_SIZE = b"size"
_PAX_SPARSE_NAME = b"GNU.sparse.name"
_PAX_SPARSE_SIZES = {
    b"GNU.sparse.size",
    b"GNU.sparse.realsize",
}  # a sparse file has one of these
_PAX_LENGTH = re.compile(rb"[1-9][0-9]{0,8} ")
Overrides = dict[bytes, bytes]  # by the name of a PAX record


class TarHeader(NamedTuple):
    """What a member's headers say about it."""

    name: bytes
    size: int
    kind: bytes
    link_target: bytes
    end: int  # where the next member's headers begin


class HeaderReader:
    """Iterates over the members of a tar, or of several tars that were concatenated."""

    def __init__(self, stream: io.BufferedReader, span: Span = WHOLE, can_seek_back: bool = True) -> None:
        self._stream = stream
        self._span = span
        self._can_seek_back = can_seek_back
        self._tar_start = None if span.start else 0  # where the current one of the concatenated tars began, if known

    def __iter__(self) -> Iterator[TarHeader]:
        """The caller may read each member's data from the stream. Raises Refusal where the archive breaks."""
        stream = self._stream
        position, stop = self._span
        overrides: Overrides = {}
        while True:
            stream.seek(min(position, _MAX_OFFSET))
            block = stream.read(BLOCK)
            if len(block) < BLOCK:
                raise Refusal(CUT_OFF)

            if block == _ZERO_BLOCK:
                zeros_end = _skip_zeros(stream)
                is_last = not stream.peek(1)
                if overrides or not self._zeros_end_a_tar(position, zeros_end, is_last):
                    yield TarHeader(name=b"", size=zeros_end - position, kind=ZEROS, link_target=b"", end=zeros_end)
                if is_last:
                    return
                if zeros_end % BLOCK:
                    raise Refusal(DAMAGED_HEADER)
                overrides = {}
                position = zeros_end
                continue

            header = _parse_header(block, position)
            if header.kind in EXTENSION_KINDS and header.size <= _MAX_EXTENSION_BYTES:
                overrides |= _parse_extension(header.kind, stream.read(header.size))
            elif header.kind != PAX_GLOBAL_HEADER:
                if overrides:
                    header = _with_overrides(header, overrides, position)
                    overrides = {}
                yield header
            position = header.end
            if stop is not None and position >= stop:
                return

    def _zeros_end_a_tar(self, start: int, end: int, is_last: bool) -> bool:
        """Whether these zeros are an end mark and its padding, as opposed to members that were never written.

        If so, the next of the concatenated tars starts after them.
        """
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

    def _follows_zeros(self, position: int) -> bool:
        if not self._can_seek_back:
            return False
        self._stream.seek(position - BLOCK)
        return self._stream.read(BLOCK) == _ZERO_BLOCK

    def _find_tar_start(self) -> int:
        if self._tar_start is None:  # it lies before this span, so walk the headers up to there
            earlier = HeaderReader(self._stream, Span(0, self._span.start))
            for _ in earlier:
                pass
            self._tar_start = earlier._tar_start or 0
        return self._tar_start


def _parse_header(block: bytes, position: int) -> TarHeader:
    try:
        size = _parse_number(block[_SIZE])
        checksum = _parse_number(block[_CHECKSUM])
    except ValueError:
        raise Refusal(DAMAGED_HEADER) from None
    # Tar sums the block's bytes, with spaces in place of the checksum. Adler-32's low half is one more than a sum.
    block_sum = (zlib.adler32(block) & 0xFFFF) - 1
    expected = block_sum - sum(block[_CHECKSUM]) + _BLANK_CHECKSUM
    if size < 0 or (expected - checksum) % _ADLER_MODULUS:
        raise Refusal(DAMAGED_HEADER)

    name = _up_to_nul(block[_NAME])
    if block[_NAME_PREFIX.start] and block[_MAGIC] == _POSIX_MAGIC:
        name = _up_to_nul(block[_NAME_PREFIX]) + b"/" + name
    link_target = _up_to_nul(block[_LINK_TARGET]) if block[_LINK_TARGET.start] else b""
    return TarHeader(name, size, block[_KIND], link_target, _member_end(position, size))


def _parse_number(field: bytes) -> int:
    if field[0] == _BINARY_NUMBER:
        return int.from_bytes(field[1:], "big")
    octal_digits, _, _ = field.partition(b"\0")
    return int(octal_digits.strip() or b"0", 8)


def _up_to_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _member_end(header_position: int, size: int) -> int:
    data_blocks = (size + BLOCK - 1) // BLOCK
    return header_position + BLOCK + data_blocks * BLOCK


def _parse_extension(kind: bytes, data: bytes) -> Overrides:
    if kind == GNU_LONG_NAME:
        return {_PAX_NAME: _up_to_nul(data)}
    if kind == GNU_LONG_LINK:
        return {_PAX_LINK_TARGET: _up_to_nul(data)}
    if b"path=" in data or b"size=" in data:  # most PAX headers hold only times
        return _parse_pax_records(data)
    return {}


def _parse_pax_records(data: bytes) -> Overrides:
    """Each record is `LENGTH NAME=VALUE` and a line break. A value may hold line breaks too, so the length counts."""
    records = {}
    start = 0
    while length := _PAX_LENGTH.match(data, start):
        start += int(length[0])
        name, _, value = data[length.end() : start].partition(b"=")
        records[name] = value.removesuffix(b"\n")
    return records


def _with_overrides(header: TarHeader, overrides: Overrides, position: int) -> TarHeader:
    name = overrides.get(_PAX_SPARSE_NAME) or overrides.get(_PAX_NAME, header.name)
    size_digits = overrides.get(_PAX_SIZE, b"")
    size = int(size_digits) if size_digits.isdigit() else header.size
    kind = header.kind if _PAX_SPARSE_SIZES.isdisjoint(overrides) else GNU_SPARSE_FILE
    link_target = overrides.get(_PAX_LINK_TARGET, header.link_target)
    return TarHeader(name, size, kind, link_target, _member_end(position, size))


def _fills_a_record(zeros: int, tar_bytes: int) -> bool:
    """Whether a tar of this length ends with this many zeros under one of the usual blocking factors."""
    record_sizes = (factor * BLOCK for factor in BLOCKING_FACTORS)
    return any(tar_bytes % size == 0 and END_MARK <= zeros < END_MARK + size for size in record_sizes)


def _skip_zeros(stream: io.BufferedReader) -> int:
    """Go to the next byte that is not zero, or to the end, and return that position."""
    ahead = stream.peek(1)
    while ahead and ahead == bytes(len(ahead)):
        stream.read(len(ahead))
        _skip_sparse_hole(stream)
        ahead = stream.peek(1)
    leading_zeros = len(ahead) - len(ahead.lstrip(b"\0"))
    stream.read(leading_zeros)
    return stream.tell()


def _skip_sparse_hole(stream: io.BufferedReader) -> None:
    if isinstance(stream.raw, io.FileIO):
        try:
            stream.seek(stream.tell(), os.SEEK_DATA)
        except OSError as error:  # any other error says that this file system knows no holes
            if error.errno == errno.ENXIO:
                stream.seek(0, os.SEEK_END)
