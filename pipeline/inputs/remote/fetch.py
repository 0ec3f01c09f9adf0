"""Downloading objects, many at once and ahead of the reader."""

import asyncio
import io
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

from pipeline.inputs.remote.file_systems import as_connection_errors, locate
from pipeline.items import File
from stores.names import full_path, unescape

WHOLE_BYTES = 16 << 20  # smaller objects come in one request, larger ones in blocks of this size
AHEAD_BYTES = 64 << 20  # of objects that are on their way, or waiting for their turn
AHEAD_OBJECTS = 512
THREADS = 32  # for large objects, and for file systems that have no coroutines


def open_object(url: str, size: int) -> BinaryIO:
    system, path = locate(url)
    with as_connection_errors():
        if size <= WHOLE_BYTES:
            return io.BytesIO(system.cat_file(path))
        return io.BufferedReader(_ObjectStream(system.open(path, block_size=WHOLE_BYTES)))


def prefetch(files: Sequence[File]) -> Generator[Future[BinaryIO], None, None]:
    """Yield each object's stream, in order, while those after it are fetched."""
    waiting = deque(files)
    started: deque[tuple[Future[BinaryIO], int]] = deque()  # each with the bytes that it holds in memory
    started_bytes = 0
    threads = ThreadPoolExecutor(THREADS, "fetch")
    try:
        while waiting or started:
            while waiting and len(started) < AHEAD_OBJECTS:
                size = min(waiting[0].size, WHOLE_BYTES)
                if started and started_bytes + size > AHEAD_BYTES:
                    break
                download = _start_download(waiting.popleft(), threads)
                started.append((download, size))
                started_bytes += size
            download, size = started[0]
            yield download
            started.popleft()
            started_bytes -= size
    finally:
        for download, _ in started:
            download.cancel()
        threads.shutdown(wait=False)


def _start_download(file: File, threads: ThreadPoolExecutor) -> Future[BinaryIO]:
    url = unescape(full_path(file.source, file.path))
    system, path = locate(url)
    if file.size <= WHOLE_BYTES and system.async_impl:  # a thread for each would only add contention for the GIL
        return asyncio.run_coroutine_threadsafe(_download_whole(system, path), system.loop)
    return threads.submit(open_object, url, file.size)


async def _download_whole(system: Any, path: str) -> BinaryIO:
    with as_connection_errors():
        return io.BytesIO(await system._cat_file(path))  # fsspec's coroutines all begin with an underscore


class _ObjectStream(io.RawIOBase):
    """An object as a plain file. Its failures are all ConnectionError, so none is taken for a damaged archive."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        with as_connection_errors():
            return self._file.readinto(buffer)
