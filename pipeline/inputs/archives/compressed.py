"""A gzip, bzip2, xz or Zstandard file as a plain stream that knows how much of itself the checksums vouch for."""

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
SMALL_STEP_BYTES = 512
XZ_MEMORY_BYTES = 512 << 20  # xz -9 needs 65 MB
TRAILER_BYTES = 32  # the most zeros that a whole stream may end with


class _Gzip:
    """zlib's decompressor, with the interface that the other three share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 16)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        chunk = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(chunk) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return chunk


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": _Gzip,
    "bzip2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=XZ_MEMORY_BYTES),
    "zstd": zstd.ZstdDecompressor,
}
ERRORS = (zlib.error, OSError, lzma.LZMAError, zstd.ZstdError)


class Decompressed(io.RawIOBase):
    """It seeks forward only. At damage it simply ends, and its attributes then say why."""

    def __init__(self, source: BinaryIO, kind: str, fails_after: float = math.inf) -> None:
        """A step that fails loses its output, so from `fails_after` on, the steps are small."""
        self.total = 0  # bytes decompressed
        self.verified = 0  # bytes, up to the last checksum that held
        self.is_cut = False
        self.error: Exception | None = None
        self._source, self._kind, self._fails_after = source, kind, fails_after
        self._end = _end_of_data(source)
        source.seek(0)
        self._chunks = self._decompress()
        self._chunk = memoryview(b"")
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
        while self._position < target and self._take(target - self._position):
            pass
        return self._position

    def _take(self, most: int) -> memoryview:
        self._chunk = self._chunk or memoryview(next(filter(None, self._chunks), b""))
        data, self._chunk = self._chunk[:most], self._chunk[most:]
        self._position += len(data)
        return data

    def _read_source(self) -> bytes:
        return self._source.read(max(0, min(CHUNK_BYTES, self._end - self._source.tell())))

    def _decompress(self) -> Iterator[bytes]:
        """Parallel compressors and `cat` put several streams in a file, each with its own checksum."""
        data = self._read_source()
        while data:
            decompressor = _DECOMPRESSORS[self._kind]()
            while not decompressor.eof:
                if decompressor.needs_input and not (data := data or self._read_source()):
                    chunk = self._finish_with_zeros(decompressor)
                else:
                    chunk = self._step(decompressor, data)
                if self.error or self.is_cut:
                    return
                self.total += len(chunk)
                data = b""
                yield chunk
            self.verified = self.total
            data = decompressor.unused_data.lstrip(b"\0")
            while not data and (data := self._read_source()):
                data = data.lstrip(b"\0")

    def _step(self, decompressor: Any, data: bytes) -> bytes:
        try:
            return decompressor.decompress(data, CHUNK_BYTES if self.total < self._fails_after else SMALL_STEP_BYTES)
        except ERRORS as error:
            self.error = error
            return b""

    def _finish_with_zeros(self, decompressor: Any) -> bytes:
        """The zeros at the file's end count only if they complete it. A preallocated file's would decode to garbage."""
        chunk = self._step(decompressor, self._source.read(TRAILER_BYTES))
        self.is_cut, self.error = not decompressor.eof, None
        return chunk


def _end_of_data(source: BinaryIO) -> int:
    """Where the file would end without its last zeros."""
    end = source.seek(0, os.SEEK_END)
    while end:
        start = source.seek(max(0, end - CHUNK_BYTES))
        chunk = source.read(end - start)
        if chunk != bytes(len(chunk)):
            return start + len(chunk.rstrip(b"\0"))
        end = start
    return 0
