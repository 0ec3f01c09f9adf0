"""Object stores, through fsspec."""

import asyncio
import datetime
import functools
import glob
import io
import os
import threading
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from pipeline.inputs import patterns
from pipeline.inputs.retries import StoreDown
from pipeline.items import File, stamp_of, unreadable
from stores.errors import InputError, Pool5Error
from stores.names import escape, full_path, unescape

WHOLE_BYTES = 16 << 20  # smaller objects come in one request, larger ones in blocks of this size
REQUESTS_AT_ONCE = 128  # an object store answers slowly, but many requests at once
AHEAD_BYTES = 64 << 20  # of objects that are on their way, or waiting for their turn
AHEAD_OBJECTS = 512

Found = dict[str, dict[str, Any]]  # what fsspec knows of each path
_connecting = threading.Lock()


@functools.cache
def _file_system(root: str, process: int) -> Any:
    """All the threads of a process share its connections. A forked process needs its own."""
    if root == "s3://":
        from pipeline.inputs.s3 import S3

        return S3(REQUESTS_AT_ONCE, use_listings_cache=False)
    import fsspec

    return fsspec.core.url_to_fs(root, use_listings_cache=False)[0]


def _locate(url: str) -> tuple[Any, str]:
    protocol, _, rest = url.partition("://")
    if protocol in ("http", "https"):
        raise InputError(f"pool5 does not download from the web ({url}). Fetch the crawl first, as with img2dataset.")
    # fsspec sees no more than the host, as it would take a `::` in a key for a chain of URLs.
    root = "s3://" if protocol in ("s3", "s3a") else f"{protocol}://{rest.partition('/')[0]}"
    try:
        with _connecting:
            system = _file_system(root, os.getpid())
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}. For s3://, install pool5 with its [s3] extra.") from None
    return system, system._strip_protocol(f"{protocol.rpartition('::')[2]}://{rest}")


def _row(name: str, info: dict[str, Any]) -> tuple:
    when = info.get("LastModified") or info.get("mtime") or info.get("created") or 0
    micros = int(1e6 * (when.timestamp() if isinstance(when, datetime.datetime) else float(when)))
    etag = info.get("ETag") or info.get("etag")
    # S3's listings and look-ups give times to different precision. With no ETag, only the exact time shows a change.
    time = micros // 10**6 if etag else micros
    return escape(name), info["size"], micros, stamp_of(info["size"], time, zlib.crc32(str(etag).encode())), None


def listing(url: str) -> Iterator[tuple]:
    """The listing.SCHEMA row of each object that a key, a prefix or a pattern names."""
    system, path = _locate(url)
    protocol = url.partition("://")[0]
    is_empty = True
    with _listing_errors(url):
        for base, found in _pages(system, protocol, path.rstrip("/")):
            source = escape(f"{protocol}://{base}")
            for name, info in found.items():
                if info["type"] == "file" and not name.endswith("/"):
                    is_empty = False
                    yield source, *_row(name[len(base) :].removeprefix("/"), info)
    if is_empty:
        raise InputError(f"There is nothing at {url}.")


@contextmanager
def _listing_errors(url: str) -> Iterator[None]:
    try:
        yield
    except Pool5Error:
        raise
    except Exception as error:  # each store's client has its own errors
        raise Pool5Error(f"Cannot list {url}: {error}. Check the address and your credentials.") from error


def _pages(system: Any, protocol: str, path: str) -> Iterator[tuple[str, Found]]:
    """What is at a path, with the folder that it starts from. Only a prefix on S3 comes a page at a time."""
    is_empty = True
    for found in system.pages(path) if hasattr(system, "pages") and not patterns.is_pattern(path) else ():
        is_empty = False
        yield path, found
    if is_empty:
        found = system.find(path, detail=True)  # first as it is written: a name may hold brackets
        base = path.rpartition("/")[0] if found.get(path, {}).get("type") == "file" else path
        yield _matches(system, protocol, path) if not found and patterns.is_pattern(path) else (base, found)


def exists(url: str) -> bool:
    system, path = _locate(url)
    with _listing_errors(url), suppress(FileNotFoundError):
        return bool(system.info(path))
    return False


def names_at(url: str) -> set[str]:
    """The names in a folder, or none if it is not there."""
    system, path = _locate(url)
    with _listing_errors(url), suppress(FileNotFoundError):
        return {name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)}
    return set()


def _matches(system: Any, protocol: str, pattern: str) -> tuple[str, Found]:
    """The folder that a pattern starts from, and all that it matches."""
    folder, choices = patterns.split(pattern, system.isdir)

    def match(choice: str) -> Found:
        if not patterns.has_wildcard(choice):
            if found := system.find(folder + choice, detail=True):
                return found
            raise InputError(f"There is nothing at {protocol}://{folder}{choice}, which the braces name.")
        found = system.glob(glob.escape(folder) + choice, detail=True)
        for name in [name for name, info in found.items() if info["type"] == "directory"]:
            found |= system.find(name, detail=True)
        return found

    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "list") as pool:
        matches = {name: info for found in pool.map(match, choices) for name, info in found.items()}
    return folder.removesuffix("/"), matches


def objects(urls: list[str]) -> Iterator[tuple]:
    """The same for objects named one by one. Their source is their bucket."""

    def look_up(url: str) -> tuple:
        protocol, _, rest = url.partition("://")
        bucket, _, name = rest.partition("/")
        system, path = _locate(url)
        try:
            with _connection_errors():
                row = _row(name, system.info(path))
        except OSError as error:
            row = escape(name), 0, 0, 0, str(unreadable(error))
        return escape(f"{protocol}://{bucket}"), *row

    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "list") as pool:
        for start in range(0, len(urls), 4096):
            yield from pool.map(look_up, urls[start : start + 4096])


class _Reads(io.RawIOBase):
    """An object as a plain file, whose failures are all ConnectionError and so never pass for damage."""

    def __init__(self, file: Any) -> None:
        self.seek, self.tell, self._file = file.seek, file.tell, file  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _connection_errors():
            return self._file.readinto(buffer)


@contextmanager
def _connection_errors() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, MemoryError, StoreDown):
        raise
    except Exception as error:  # each store's client has its own errors
        raise ConnectionError(str(error) or type(error).__name__) from error


def open_object(url: str, size: int) -> BinaryIO:
    system, path = _locate(url)
    with _connection_errors():
        if size <= WHOLE_BYTES:
            return io.BytesIO(system.cat_file(path))
        return io.BufferedReader(_Reads(system.open(path, block_size=WHOLE_BYTES)))


async def _whole(system: Any, path: str) -> BinaryIO:
    with _connection_errors():
        return io.BytesIO(await system._cat_file(path))  # fsspec's coroutines all begin with an underscore


def _start(file: File, threads: ThreadPoolExecutor) -> Future[BinaryIO]:
    url = unescape(full_path(file.source, file.path))
    system, path = _locate(url)
    if file.size <= WHOLE_BYTES and system.async_impl:  # a thread for each would only add fights over the GIL
        return asyncio.run_coroutine_threadsafe(_whole(system, path), system.loop)
    return threads.submit(open_object, url, file.size)


def prefetch(files: Sequence[File]) -> Generator[Future[BinaryIO], None, None]:
    """Each object's stream, in order, while those after it are fetched."""
    waiting = deque(files)
    ahead: deque[tuple[Future[BinaryIO], int]] = deque()
    ahead_bytes = 0
    threads = ThreadPoolExecutor(32, "fetch")
    try:
        while waiting or ahead:
            while waiting and len(ahead) < AHEAD_OBJECTS:
                size = min(waiting[0].size, WHOLE_BYTES)
                if ahead and ahead_bytes + size > AHEAD_BYTES:
                    break
                ahead.append((_start(waiting.popleft(), threads), size))
                ahead_bytes += size
            stream, size = ahead[0]
            yield stream
            ahead.popleft()
            ahead_bytes -= size
    finally:
        for stream, _ in ahead:
            stream.cancel()
        threads.shutdown(wait=False)
