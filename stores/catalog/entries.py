"""The keys under which the index finds a catalog row: its path, its content, its earlier contents and its URL.

A path's key holds a few bytes of the hash of each of its parts, last part first. So the paths that end alike lie
together, and a trailing part of a path is a range of keys. Such a hit is only a candidate until its row is read.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from stores.catalog import columns
from stores.catalog.columns import Column
from stores.keys import PACKED, Hashes, packed

COLUMNS = ["source", "path", "archive", "content_hash", "earlier", "url"]  # that the entries are made from
NAME_BYTES = 4  # of a path's key
FOLDER_BYTES = (3, 2, 2, 2, 3)  # for each of the last four folders, and for all those above
KNOWN_BYTES = np.cumsum([NAME_BYTES, *FOLDER_BYTES[:-1]])  # of a key, from a path's last 1, 2, ... parts
_DIGEST_BYTES = 4  # of XXH32
_IS_IN_KEY = np.arange(_DIGEST_BYTES) < np.array(FOLDER_BYTES)[:, None]  # for each byte of each folder's digest


def _as_bytes(texts: Column) -> list[bytes]:
    return texts.cast(pa.binary()).to_pylist()


def _digests(texts: Iterable[bytes]) -> np.ndarray:
    """The bytes of each text's hash, end to end."""
    return np.frombuffer(b"".join(map(xxhash.xxh32_digest, texts)), np.uint8)


def path_keys(full_paths: Column) -> np.ndarray:
    halves = pc.split_pattern(full_paths, "/", max_splits=1, reverse=True)
    folders = pc.list_element(halves, 0)
    names = pc.list_element(halves, 1)
    distinct_folders = pc.unique(folders)
    folder_bytes = _folder_bytes(distinct_folders)[pc.index_in(folders, distinct_folders).to_numpy()]
    name_bytes = _digests(_as_bytes(names)).reshape(-1, NAME_BYTES)
    return np.hstack([name_bytes, folder_bytes]).ravel().view(PACKED)


def _folder_bytes(folders: pa.Array) -> np.ndarray:
    """A row for each folder, with the bytes that it adds to the keys of its files."""
    levels = len(FOLDER_BYTES)
    no_parts = [b""] * levels  # a short path is filled up with empty parts
    parts: list[bytes] = []
    for folder in _as_bytes(folders):
        last_first = folder.rsplit(b"/", levels - 1)[::-1]
        parts += last_first + no_parts[len(last_first) :]
    return _digests(parts).reshape(-1, levels, _DIGEST_BYTES)[:, _IS_IN_KEY]


def ending_keys(references: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest key of a path that ends with each reference."""
    texts = pa.array(references, pa.string())
    is_full_path = pc.starts_with(texts, "/")
    with_slash = pc.if_else(is_full_path, texts, pc.binary_join_element_wise("", texts, "/"))
    key_bytes = path_keys(with_slash).view(np.uint8).reshape(-1, PACKED.itemsize)

    slashes = pc.count_substring(texts, "/").to_numpy()
    known_bytes = KNOWN_BYTES[np.minimum(slashes, len(KNOWN_BYTES) - 1)]
    known_bytes[is_full_path.to_numpy(zero_copy_only=False)] = PACKED.itemsize
    is_known = np.arange(PACKED.itemsize) < known_bytes[:, None]
    lowest = np.where(is_known, key_bytes, np.uint8(0))
    highest = np.where(is_known, key_bytes, np.uint8(255))
    return lowest.view(PACKED).ravel(), highest.view(PACKED).ravel()


def earlier_keys(hashes: Hashes) -> np.ndarray:
    """The keys of contents that a path once held. Their bits are inverted, to tell them from current contents."""
    return (~packed(hashes).view(np.uint8)).view(PACKED)


def url_keys(urls: Column) -> np.ndarray:
    return np.frombuffer(b"".join(xxhash.xxh3_128_digest(url, seed=1) for url in _as_bytes(urls)), PACKED)


def earlier_hashes(rows: pa.Table) -> pa.ChunkedArray:
    """The earlier hashes of all the rows, end to end."""
    return pc.list_flatten(pc.split_pattern(rows["earlier"].drop_null(), ","))


def of_part(rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The keys of a part's entries, and their rows. An earlier content has its place in `earlier_hashes` instead."""

    def rows_with(column: str) -> np.ndarray:
        return np.flatnonzero(pc.is_valid(rows[column]).to_numpy())

    archives = pc.unique(columns.full_files(rows.take(rows_with("archive"))))
    earlier = earlier_keys(earlier_hashes(rows))
    keys_and_rows = [
        (path_keys(columns.full_paths(rows)), np.arange(len(rows))),
        (path_keys(archives), np.zeros(len(archives), int)),  # these only say which parts hold an archive
        (packed(rows["content_hash"].drop_null()), rows_with("content_hash")),
        (earlier, np.arange(len(earlier))),
        (url_keys(rows["url"].drop_null()), rows_with("url")),
    ]
    keys, row_numbers = zip(*keys_and_rows, strict=True)
    return np.concatenate(keys), np.concatenate(row_numbers)
