"""Content hashes in their three forms: text, keys (32 ASCII bytes in NumPy) and packed keys (16 bytes)."""

import binascii
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import xxhash

from stores.errors import InputError

HASH = re.compile(r"[0-9a-f]{32}")
KEY = np.dtype("S32")  # XXH3-128 of the file's bytes, in hexadecimal
PACKED = np.dtype("S16")  # a key as the index holds it
Hashes: TypeAlias = Sequence[str] | np.ndarray | pa.Array | pa.ChunkedArray


def content_hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest(keys: np.ndarray) -> str:
    """The hash of a shard's keys. It is the shard's name, so work that is done twice gives the same file."""
    return xxhash.xxh3_128_hexdigest(keys.tobytes())


def as_keys(hashes: Hashes) -> np.ndarray:
    if not isinstance(hashes, pa.Array | pa.ChunkedArray):
        return np.ascontiguousarray(hashes, KEY)
    binary = hashes.cast(pa.binary(KEY.itemsize))
    chunks = binary.chunks if isinstance(binary, pa.ChunkedArray) else [binary]
    return join([_view_as_keys(chunk) for chunk in chunks if len(chunk)])


def _view_as_keys(binary: pa.Array) -> np.ndarray:
    _validity, data = binary.buffers()
    return np.frombuffer(data, KEY, count=len(binary), offset=binary.offset * KEY.itemsize)


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate any number of arrays of keys, even none."""
    return np.concatenate([np.empty(0, KEY), *parts])


def packed(hashes: Hashes) -> np.ndarray:
    try:
        return np.frombuffer(binascii.unhexlify(as_keys(hashes).tobytes()), PACKED)
    except binascii.Error:
        raise InputError("These are not content hashes. `store.hashes(images)` gives them.") from None


def _halves(hashes: Hashes) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second 64 bits of each hash. Numbers sort and compare sooner than strings."""
    numbers = packed(hashes).view(np.uint64)
    return numbers[0::2], numbers[1::2]


class KeyIndex:
    """An in-memory lookup of the position of a key in an array, in 24 bytes a key.

    A key that the array has several times always gives the same one of its positions.
    """

    def __init__(self, keys: np.ndarray) -> None:
        high, low = _halves(keys)
        self._order = np.argsort(high)
        self._high = high[self._order]
        self._low = low[self._order]

    def __len__(self) -> int:
        return len(self._order)

    def find(self, hashes: Hashes) -> np.ndarray:
        """The position of each hash, or -1 for one that is absent."""
        high, low = _halves(hashes)
        positions = np.full(len(high), -1)
        queries = np.argsort(high)  # sorted probes stay in the CPU's cache
        slots = np.searchsorted(self._high, high[queries])
        while len(queries):  # once, unless two keys share their first half
            is_candidate = slots < len(self)
            is_candidate[is_candidate] = self._high[slots[is_candidate]] == high[queries[is_candidate]]
            queries = queries[is_candidate]
            slots = slots[is_candidate]

            is_match = self._low[slots] == low[queries]
            positions[queries[is_match]] = self._order[slots[is_match]]
            queries = queries[~is_match]
            slots = slots[~is_match] + 1
        return positions

    def has(self, hashes: Hashes) -> np.ndarray:
        return self.find(hashes) >= 0
