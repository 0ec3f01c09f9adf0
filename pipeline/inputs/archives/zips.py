"""The members of a zip file."""

import copy
import io
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import inflate64

from pipeline.inputs.archives.member import DAMAGE, member, refusal_for, refused
from pipeline.items import File, Item, Refusal

ENCRYPTED = 1  # a flag bit
DEFLATE64 = 9  # Windows Explorer chooses it for large zips
DEFLATE64_STEP_BYTES = 4096  # they may give 30,000 times as many
END_RECORD = b"PK\5\6"
END_RECORD_REACH = 22 + 0xFFFF  # its length, with the longest comment
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 93: "Zstandard", 95: "xz", 96: "WinZip JPEG", 98: "PPMd"}


def members(file: File, stream: BinaryIO) -> Iterator[Item]:
    with zipfile.ZipFile(stream) as archive:
        for info in _in_order(archive)[slice(*file.span)]:
            if info.filename.endswith("/"):
                continue
            try:
                item = member(file, info.filename, info.file_size, partial(_read, archive, info))
            except DAMAGE as error:
                item = refused(file, info.filename, info.file_size, refusal_for(error))
            yield item
        if file.span.stop is None:
            _check_index(stream, len(archive.infolist()))


def _check_index(stream: BinaryIO, entries: int) -> None:
    """`zipfile` takes a damaged index for a short one."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(max(0, size - END_RECORD_REACH))
    record = stream.read().rpartition(END_RECORD)[2]
    promised = int.from_bytes(record[6:8], "little")
    if promised not in (entries % 0x10000, 0xFFFF):  # a count that does not fit wraps around, or is all ones
        raise Refusal(f"corrupt: its index lists {entries:,} of {promised:,} members")
    stream.seek(0)
    if not entries and stream.read(len(END_RECORD)) != END_RECORD:
        raise Refusal("corrupt: its index lists none of its members")


def places(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    with zipfile.ZipFile(stream) as archive:
        yield from enumerate((info.compress_size for info in _in_order(archive)[:-1]), 1)


def _in_order(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return sorted(archive.infolist(), key=lambda info: info.header_offset)


def _read(archive: zipfile.ZipFile, info: zipfile.ZipInfo, count: int) -> bytes:
    if info.flag_bits & ENCRYPTED:
        raise Refusal("unsupported format: encrypted")
    if info.compress_type == DEFLATE64:
        return _read_deflate64(archive, info, count)
    try:
        with archive.open(info) as content:
            return content.read(count)
    except NotImplementedError:
        method = _OTHER_METHODS.get(info.compress_type, f"method {info.compress_type}")
        raise Refusal(f"unsupported format: a zip member compressed with {method}; unpack the zip") from None


def _read_deflate64(archive: zipfile.ZipFile, info: zipfile.ZipInfo, count: int) -> bytes:
    # Described as a stored member with no checksum, it gives its compressed bytes.
    stored = copy.copy(info)
    stored.compress_type = zipfile.ZIP_STORED
    stored.file_size = info.compress_size
    del stored.CRC
    inflater, content = inflate64.Inflater(), io.BytesIO()
    with archive.open(stored) as packed:
        while content.tell() < count and not inflater.eof and (step := packed.read(DEFLATE64_STEP_BYTES)):
            content.write(inflater.inflate(step))
    content.truncate(count)
    data = content.getvalue()
    if count == info.file_size and zlib.crc32(data) != info.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {info.filename!r}")
    return data
