"""Listing the objects that a URL names, and looking up single ones."""

import datetime
import glob
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pipeline.inputs import patterns
from pipeline.inputs.remote.file_systems import REQUESTS_AT_ONCE, as_connection_errors, as_listing_errors, locate
from pipeline.items import File, stamp_of, unreadable
from stores.errors import InputError
from stores.names import escape

LOOK_UPS_QUEUED = 4096
MICROSECONDS = 10**6  # in a second

Details = dict[str, Any]  # what fsspec knows of an object or a folder
DetailsByPath = dict[str, Details]


def list_url(url: str) -> Iterator[File]:
    """Yield each object that a key, a prefix or a pattern names."""
    system, path = locate(url)
    protocol, _, _ = url.partition("://")
    is_empty = True
    with as_listing_errors(url):
        for folder, page in _pages(system, protocol, path.rstrip("/")):
            source = escape(f"{protocol}://{folder}")
            for name, details in page.items():
                if details["type"] == "file" and not name.endswith("/"):
                    is_empty = False
                    yield _file(source, name[len(folder) :].removeprefix("/"), details)
    if is_empty:
        raise InputError(f"There is nothing at {url}.")


def look_up(urls: list[str]) -> Iterator[File]:
    """Yield the object at each URL. Its source is its bucket."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "list") as pool:
        for start in range(0, len(urls), LOOK_UPS_QUEUED):
            yield from pool.map(_look_up_one, urls[start : start + LOOK_UPS_QUEUED])


def exists(url: str) -> bool:
    system, path = locate(url)
    with as_listing_errors(url), suppress(FileNotFoundError):
        return bool(system.info(path))
    return False


def names_in_folder(url: str) -> set[str]:
    """A folder that does not exist has none."""
    system, path = locate(url)
    with as_listing_errors(url), suppress(FileNotFoundError):
        return {name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)}
    return set()


def _file(source: str, name: str, details: Details) -> File:
    modified = details.get("LastModified") or details.get("mtime") or details.get("created") or 0
    seconds = modified.timestamp() if isinstance(modified, datetime.datetime) else float(modified)
    mtime = int(MICROSECONDS * seconds)
    etag = details.get("ETag") or details.get("etag")
    # S3's listings and look-ups give times to different precision. With no ETag, only the exact time shows a change.
    stable_time = mtime // MICROSECONDS if etag else mtime
    stamp = stamp_of(details["size"], stable_time, zlib.crc32(str(etag).encode()))
    return File(source, escape(name), details["size"], mtime, stamp)


def _look_up_one(url: str) -> File:
    protocol, _, rest = url.partition("://")
    bucket, _, name = rest.partition("/")
    source = escape(f"{protocol}://{bucket}")
    system, path = locate(url)
    try:
        with as_connection_errors():
            return _file(source, name, system.info(path))
    except OSError as error:
        return File(source, escape(name), size=0, mtime=0, stamp=0, problem=str(unreadable(error)))


def _pages(system: Any, protocol: str, path: str) -> Iterator[tuple[str, DetailsByPath]]:
    """Yield what is at a path, after the folder that it starts from. Only a prefix on S3 takes several pages."""
    if hasattr(system, "pages") and not patterns.is_pattern(path):
        is_a_prefix = False
        for page in system.pages(path):
            is_a_prefix = True
            yield path, page
        if is_a_prefix:
            return

    found = system.find(path, detail=True)  # first as it is written: a name may hold brackets
    if not found and patterns.is_pattern(path):
        yield _expand_pattern(system, protocol, path)
    elif path in found and found[path].get("type") == "file":
        folder, _, _ = path.rpartition("/")
        yield folder, found
    else:
        yield path, found


def _expand_pattern(system: Any, protocol: str, pattern: str) -> tuple[str, DetailsByPath]:
    """The folder that a pattern starts from, and all that it matches."""
    folder, choices = patterns.split(pattern, system.isdir)

    def matches_of(choice: str) -> DetailsByPath:
        if not patterns.has_wildcard(choice):
            found = system.find(folder + choice, detail=True)
            if not found:
                raise InputError(f"There is nothing at {protocol}://{folder}{choice}, which the braces name.")
            return found
        found = system.glob(glob.escape(folder) + choice, detail=True)
        matched_folders = [name for name, details in found.items() if details["type"] == "directory"]
        for name in matched_folders:
            found |= system.find(name, detail=True)
        return found

    matches: DetailsByPath = {}
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "list") as pool:
        for found in pool.map(matches_of, choices):
            matches |= found
    return folder.removesuffix("/"), matches
