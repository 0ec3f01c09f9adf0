"""The keys under which the index finds a catalog row: its path, its content, its earlier contents and its URL.

A path's key holds a few bytes of the hash of each of its parts, last part first. So the paths that end alike lie
together, and a trailing part of a path is a range of keys. Such a hit is only a candidate until its row is read.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from stores.catalog import columns
from stores.catalog.columns import Column
from stores.keys import PACKED, Hashes, packed

COLUMNS = ["source", "path", "archive", "content_hash", "earlier", "url"]
NAME_BYTES = 4
FOLDER_BYTES = (3, 2, 2, 2, 3)  # for each of the last four folders, and for all those above
KNOWN_BYTES = np.cumsum([NAME_BYTES, *FOLDER_BYTES[:-1]])  # of a key, from a path's last 1, 2, ... parts


def _bytes(texts: Column) -> list[bytes]:
    return texts.cast(pa.binary()).to_pylist()


def _folder_key(folder: bytes) -> bytes:
    parts = folder.rsplit(b"/", len(FOLDER_BYTES) - 1)[::-1] + [b""] * len(FOLDER_BYTES)
    return b"".join(xxhash.xxh32_digest(part)[:width] for part, width in zip(parts, FOLDER_BYTES, strict=False))


def path_keys(full_paths: Column) -> np.ndarray:
    halves = pc.split_pattern(full_paths, "/", max_splits=1, reverse=True)
    folders, names = pc.list_element(halves, 0), pc.list_element(halves, 1)
    keys = np.empty(len(halves), [("name", f"V{NAME_BYTES}"), ("folder", f"V{sum(FOLDER_BYTES)}")])
    keys["name"] = np.frombuffer(b"".join(map(xxhash.xxh32_digest, _bytes(names))), keys.dtype["name"])
    folder_keys = np.frombuffer(b"".join(map(_folder_key, _bytes(pc.unique(folders)))), keys.dtype["folder"])
    keys["folder"] = folder_keys[columns.codes(folders)]
    return keys.view(PACKED)


def ending_keys(references: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest key of a path that ends with each reference."""
    texts = pa.array(references, pa.string())
    is_whole = pc.starts_with(texts, "/")
    keys = path_keys(pc.if_else(is_whole, texts, pc.binary_join_element_wise("", texts, "/")))
    slashes = pc.count_substring(texts, "/").to_numpy()
    known = KNOWN_BYTES[np.minimum(slashes, len(KNOWN_BYTES) - 1)]
    is_known = (np.arange(PACKED.itemsize) < known[:, None]) | is_whole.to_numpy(zero_copy_only=False)[:, None]
    digits = keys.view(np.uint8).reshape(is_known.shape)
    low, high = (np.where(is_known, digits, np.uint8(filler)).view(PACKED).ravel() for filler in (0, 255))
    return low, high


def earlier_keys(hashes: Hashes) -> np.ndarray:
    return (~packed(hashes).view(np.uint8)).view(PACKED)


def url_keys(urls: Column) -> np.ndarray:
    return np.frombuffer(b"".join(xxhash.xxh3_128_digest(url, seed=1) for url in _bytes(urls)), PACKED)


def earlier_hashes(rows: pa.Table) -> pa.ChunkedArray:
    """Those of all the rows, end to end."""
    return pc.list_flatten(pc.split_pattern(rows["earlier"].drop_null(), ","))


def of_part(rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The keys of a part's entries, and their rows. An earlier content has its place in `earlier_hashes` instead."""

    def filled(name: str) -> np.ndarray:
        return np.flatnonzero(pc.is_valid(rows[name]).to_numpy())

    archives = pc.unique(columns.full_files(rows.take(filled("archive"))))
    earlier = earlier_keys(earlier_hashes(rows))
    pairs = [
        (path_keys(columns.full_paths(rows)), np.arange(len(rows))),
        (path_keys(archives), np.zeros(len(archives), int)),
        (packed(rows["content_hash"].drop_null()), filled("content_hash")),
        (earlier, np.arange(len(earlier))),
        (url_keys(rows["url"].drop_null()), filled("url")),
    ]
    return np.concatenate([keys for keys, _ in pairs]), np.concatenate([numbers for _, numbers in pairs])
