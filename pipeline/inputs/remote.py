"""Object stores, through fsspec."""

import datetime
import io
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from pipeline.items import stamp_of, unreadable
from stores.errors import InputError, Pool5Error
from stores.names import escape

WHOLE_BYTES = 16 << 20  # smaller objects come in one request, larger ones in blocks of this size


def _locate(url: str) -> tuple[Any, str]:
    import fsspec

    if url.startswith(("http://", "https://")):
        raise InputError(f"pool5 does not download from the web ({url}). Fetch the crawl first, as with img2dataset.")
    try:
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}. For s3://, install pool5 with its [s3] extra.") from None


def _row(name: str, info: dict[str, Any]) -> tuple:
    when = info.get("LastModified") or info.get("mtime") or info.get("created") or 0
    micros = int(1e6 * (when.timestamp() if isinstance(when, datetime.datetime) else float(when)))
    etag = zlib.crc32(str(info.get("ETag") or info.get("etag")).encode())
    # Listings and single look-ups give times to different precision.
    return escape(name), info["size"], micros, stamp_of(info["size"], micros // 10**6, etag), None


def listing(url: str) -> list[tuple[str, tuple]]:
    """The source and the find.SCHEMA row of each object under a prefix or glob."""
    system, path = _locate(url)
    path = path.rstrip("/")
    try:
        if magic := re.search(r"[*?[]", path):
            base, found = path[: magic.start()].rpartition("/")[0], system.glob(path, detail=True)
            for folder in [name for name, info in found.items() if info["type"] == "directory"]:
                found |= system.find(folder, detail=True)
        else:
            found = system.find(path, detail=True)
            base = path.rpartition("/")[0] if found.get(path, {}).get("type") == "file" else path
    except Exception as error:  # each store's client has its own errors
        raise Pool5Error(f"Cannot list {url}: {error}. Check the address and your credentials.") from error
    files = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
    if not files:
        raise InputError(f"There is nothing at {url}.")
    source = escape(f"{url.partition('://')[0]}://{base}")
    return [(source, _row(name[len(base) + 1 :], info)) for name, info in files.items()]


def objects(urls: list[str]) -> Iterator[tuple[str, tuple]]:
    """The same for objects named one by one. Their source is their bucket."""

    def look_up(url: str) -> tuple[str, tuple]:
        protocol, _, rest = url.partition("://")
        bucket, _, name = rest.partition("/")
        system, path = _locate(url)
        try:
            row = _row(name, _fetch(system.info, path))
        except OSError as error:
            row = escape(name), 0, 0, 0, str(unreadable(error))
        return escape(f"{protocol}://{bucket}"), row

    with ThreadPoolExecutor(32, "list") as pool:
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
        return _fetch(self._file.readinto, buffer)


def _fetch(call: Any, *args: Any, **options: Any) -> Any:
    try:
        return call(*args, **options)
    except (FileNotFoundError, MemoryError):
        raise
    except Exception as error:
        raise ConnectionError(str(error) or type(error).__name__) from error


def open_object(url: str, size: int) -> BinaryIO:
    system, path = _locate(url)
    if size <= WHOLE_BYTES:
        return io.BytesIO(_fetch(system.cat_file, path))
    return io.BufferedReader(_Reads(_fetch(system.open, path, block_size=WHOLE_BYTES)))
