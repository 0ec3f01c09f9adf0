"""Finding the fsspec file system for a URL, and turning its many kinds of error into ours."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.inputs.remote.retries import StoreDown
from stores.errors import InputError, Pool5Error

REQUESTS_AT_ONCE = 128  # an object store answers slowly, but many requests at once

_connecting = threading.Lock()


def locate(url: str) -> tuple[Any, str]:
    """The file system that has this URL, and the URL's path in it."""
    protocol, _, rest = url.partition("://")
    if protocol in ("http", "https"):
        raise InputError(f"pool5 does not download from the web ({url}). Fetch the crawl first, as with img2dataset.")
    # fsspec sees no more than the host, as it would take a `::` in a key for a chain of URLs.
    host, _, _ = rest.partition("/")
    root = "s3://" if protocol in ("s3", "s3a") else f"{protocol}://{host}"
    try:
        with _connecting:
            system = _file_system(root, os.getpid())
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}. For s3://, install pool5 with its [s3] extra.") from None
    _, _, last_protocol = protocol.rpartition("::")  # as in simplecache::s3
    return system, system._strip_protocol(f"{last_protocol}://{rest}")


@functools.cache
def _file_system(root: str, process_id: int) -> Any:
    """All the threads of a process share its connections. A forked process needs its own."""
    if root == "s3://":
        from pipeline.inputs.remote.s3 import S3

        return S3(REQUESTS_AT_ONCE, use_listings_cache=False)
    import fsspec

    system, _ = fsspec.core.url_to_fs(root, use_listings_cache=False)
    return system


@contextmanager
def as_listing_errors(url: str) -> Iterator[None]:
    """A listing that fails ends the run."""
    try:
        yield
    except Pool5Error:
        raise
    except Exception as error:  # each store's client has its own errors
        raise Pool5Error(f"Cannot list {url}: {error}. Check the address and your credentials.") from error


@contextmanager
def as_connection_errors() -> Iterator[None]:
    """A request for one object that fails raises ConnectionError, which sets that object aside until the next run."""
    try:
        yield
    except (FileNotFoundError, MemoryError, StoreDown):
        raise
    except Exception as error:  # each store's client has its own errors
        raise ConnectionError(str(error) or type(error).__name__) from error
