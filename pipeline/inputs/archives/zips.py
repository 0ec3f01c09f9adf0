"""Reading the members of a zip file. A span counts members, in the order of their data."""

import copy
import io
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import inflate64

from pipeline.inputs.archives.damage import PARSER_ERRORS, refusal_for
from pipeline.inputs.archives.member import read_member, refused_member
from pipeline.items import File, Item, Refusal

ENCRYPTED_FLAG = 1
DEFLATE64 = 9  # a compression method, which Windows Explorer chooses for large zips
DEFLATE64_STEP_BYTES = 4096  # they may give 30,000 times as many
UNSUPPORTED_METHODS = {1: "Shrink", 6: "Implode", 93: "Zstandard", 95: "xz", 96: "WinZip JPEG", 98: "PPMd"}

END_RECORD_SIGNATURE = b"PK\5\6"
END_RECORD_MAX_BYTES = 22 + 0xFFFF  # with the longest comment
MEMBER_COUNT_FIELD = slice(6, 8)  # after the signature
MAX_MEMBER_COUNT = 0xFFFF


def members(file: File, stream: BinaryIO) -> Iterator[Item]:
    with zipfile.ZipFile(stream) as archive:
        for info in _entries_in_order(archive)[file.span.start : file.span.stop]:
            if info.filename.endswith("/"):
                continue
            try:
                item = read_member(file, info.filename, info.file_size, partial(_read, archive, info))
            except PARSER_ERRORS as error:
                item = refused_member(file, info.filename, info.file_size, refusal_for(error))
            yield item
        if file.span.stop is None:
            _check_index(stream, len(archive.infolist()))


def cut_points(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    """Yield the number of each member but the first, with the size of the member before it."""
    with zipfile.ZipFile(stream) as archive:
        for number, previous in enumerate(_entries_in_order(archive)[:-1], start=1):
            yield number, previous.compress_size


def _entries_in_order(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return sorted(archive.infolist(), key=lambda info: info.header_offset)


def _check_index(stream: BinaryIO, listed: int) -> None:
    """Compare the members listed with the count in the end record. `zipfile` takes a damaged index for a short one."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(max(0, size - END_RECORD_MAX_BYTES))
    _, _, end_record = stream.read().rpartition(END_RECORD_SIGNATURE)
    expected = int.from_bytes(end_record[MEMBER_COUNT_FIELD], "little")
    # A count that does not fit in the field wraps around, or is given as the largest value.
    if expected not in (listed % (MAX_MEMBER_COUNT + 1), MAX_MEMBER_COUNT):
        raise Refusal(f"corrupt: its index lists {listed:,} of {expected:,} members")
    stream.seek(0)
    if not listed and stream.read(len(END_RECORD_SIGNATURE)) != END_RECORD_SIGNATURE:
        raise Refusal("corrupt: its index lists none of its members")


def _read(archive: zipfile.ZipFile, info: zipfile.ZipInfo, count: int) -> bytes:
    if info.flag_bits & ENCRYPTED_FLAG:
        raise Refusal("unsupported format: encrypted")
    if info.compress_type == DEFLATE64:
        return _read_deflate64(archive, info, count)
    try:
        with archive.open(info) as content:
            return content.read(count)
    except NotImplementedError:
        method = UNSUPPORTED_METHODS.get(info.compress_type, f"method {info.compress_type}")
        raise Refusal(f"unsupported format: a zip member compressed with {method}; unpack the zip") from None


def _read_deflate64(archive: zipfile.ZipFile, info: zipfile.ZipInfo, count: int) -> bytes:
    # `zipfile` gives a member's compressed bytes if it is described as uncompressed, with no checksum.
    as_stored = copy.copy(info)
    as_stored.compress_type = zipfile.ZIP_STORED
    as_stored.file_size = info.compress_size
    del as_stored.CRC

    inflater = inflate64.Inflater()
    content = io.BytesIO()
    with archive.open(as_stored) as compressed:
        while content.tell() < count and not inflater.eof:
            chunk = compressed.read(DEFLATE64_STEP_BYTES)
            if not chunk:
                break
            content.write(inflater.inflate(chunk))
    content.truncate(count)
    data = content.getvalue()
    if count == info.file_size and zlib.crc32(data) != info.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {info.filename!r}")
    return data
