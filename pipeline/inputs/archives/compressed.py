"""Decompressing gzip, bzip2, xz and Zstandard as a stream, and counting the bytes that a checksum has confirmed."""

import bz2
import io
import lzma
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 256 << 10
SMALL_CHUNK_BYTES = 512
XZ_MEMORY_BYTES = 512 << 20  # xz -9 needs 65 MB
GZIP_HEADER = 16  # added to zlib's window size, it asks for gzip's header and checksum
TRAILER_BYTES = 32  # the most zeros that a whole stream may end with


class _Gzip:
    """zlib's decompressor, with the interface that the other three share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | GZIP_HEADER)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        chunk = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(chunk) < max_length
        self.eof = self._zlib.eof
        self.unused_data = self._zlib.unused_data
        return chunk


COMPRESSIONS: dict[str, Callable[[], Any]] = {
    "gzip": _Gzip,
    "bzip2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=XZ_MEMORY_BYTES),
    "zstd": zstd.ZstdDecompressor,
}
_ERRORS = (zlib.error, OSError, lzma.LZMAError, zstd.ZstdError)


class Decompressed(io.RawIOBase):
    """The decompressed content of a file. It seeks forward only. At damage it ends, and `is_cut` or `error` is set."""

    def __init__(self, source: BinaryIO, compression: str, fails_after: float = math.inf) -> None:
        """A chunk that fails loses all its output, so the chunks are small from the position `fails_after` on."""
        self.decompressed_bytes = 0
        self.verified_bytes = 0  # up to the last checksum that was right
        self.is_cut = False
        self.error: Exception | None = None
        self._source = source
        self._new_decompressor = COMPRESSIONS[compression]
        self._fails_after = fails_after
        self._source_end = _end_without_zeros(source)
        source.seek(0)
        self._chunks = self._decompress_streams()
        self._unread = memoryview(b"")  # the rest of the latest chunk
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset if whence == os.SEEK_SET else self._position + offset
        assert whence != os.SEEK_END and target >= self._position
        while self._position < target:
            skipped = self._take(target - self._position)
            if not skipped:
                break
        return self._position

    def _take(self, most_bytes: int) -> memoryview:
        """The next bytes, or none at the end."""
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        data = self._unread[:most_bytes]
        self._unread = self._unread[most_bytes:]
        self._position += len(data)
        return data

    def _decompress_streams(self) -> Iterator[bytes]:
        """Parallel compressors and `cat` put several streams in a file, each with its own checksum."""
        data = self._read_source()
        while data:
            decompressor = self._new_decompressor()
            while not decompressor.eof:
                chunk = self._next_chunk(decompressor, data)
                data = b""
                if self.error or self.is_cut:
                    return
                self.decompressed_bytes += len(chunk)
                if chunk:
                    yield chunk
            self.verified_bytes = self.decompressed_bytes
            data = self._skip_padding(decompressor.unused_data)

    def _next_chunk(self, decompressor: Any, data: bytes) -> bytes:
        if decompressor.needs_input and not data:
            data = self._read_source()
            if not data:
                return self._finish_with_zeros(decompressor)
        return self._decompress(decompressor, data)

    def _decompress(self, decompressor: Any, data: bytes) -> bytes:
        most_bytes = CHUNK_BYTES if self.decompressed_bytes < self._fails_after else SMALL_CHUNK_BYTES
        try:
            return decompressor.decompress(data, most_bytes)
        except _ERRORS as error:
            self.error = error
            return b""

    def _finish_with_zeros(self, decompressor: Any) -> bytes:
        """The zeros at the file's end count only if they complete it. A preallocated file's would decode to garbage."""
        chunk = self._decompress(decompressor, self._source.read(TRAILER_BYTES))
        self.is_cut = not decompressor.eof
        self.error = None
        return chunk

    def _skip_padding(self, data: bytes) -> bytes:
        """The start of the next stream, past any zeros in `data` and in the source after it."""
        data = data.lstrip(b"\0")
        while not data:
            more = self._read_source()
            if not more:
                break
            data = more.lstrip(b"\0")
        return data

    def _read_source(self) -> bytes:
        bytes_left = max(0, self._source_end - self._source.tell())
        return self._source.read(min(CHUNK_BYTES, bytes_left))


def _end_without_zeros(source: BinaryIO) -> int:
    """Where the file would end without its last zeros."""
    end = source.seek(0, os.SEEK_END)
    while end:
        start = source.seek(max(0, end - CHUNK_BYTES))
        chunk = source.read(end - start)
        if chunk != bytes(len(chunk)):
            return start + len(chunk.rstrip(b"\0"))
        end = start
    return 0
