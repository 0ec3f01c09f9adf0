"""Content hashes, and a compact index over millions of them."""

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
    """Names a shard, so that work done twice lands on the same file."""
    return xxhash.xxh3_128_hexdigest(keys.tobytes())


def as_keys(hashes: Hashes) -> np.ndarray:
    if not isinstance(hashes, pa.Array | pa.ChunkedArray):
        return np.ascontiguousarray(hashes, KEY)
    chunks = hashes.cast(pa.binary(32)).chunks if isinstance(hashes, pa.ChunkedArray) else [hashes.cast(pa.binary(32))]
    return join([np.frombuffer(c.buffers()[1], KEY, len(c), c.offset * 32) for c in chunks if len(c)])


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, KEY), *parts])


def packed(hashes: Hashes) -> np.ndarray:
    try:
        return np.frombuffer(binascii.unhexlify(as_keys(hashes).tobytes()), PACKED)
    except binascii.Error:
        raise InputError("These are not content hashes. `store.hashes(images)` gives them.") from None


def _halves(keys: np.ndarray) -> np.ndarray:
    return packed(keys).view(np.uint64).reshape(-1, 2)


class KeyIndex:
    """Finds the position of a key, in 24 bytes a key. A key that repeats always gives the same one of its places."""

    def __init__(self, keys: np.ndarray) -> None:
        halves = _halves(keys)
        self._order = np.argsort(halves[:, 0])
        self._high, self._low = halves[self._order, 0], halves[self._order, 1]

    def __len__(self) -> int:
        return len(self._order)

    def find(self, hashes: Hashes) -> np.ndarray:
        """Positions, with -1 for a key that is absent."""
        wanted = _halves(as_keys(hashes))
        found = np.full(len(wanted), -1)
        pending = np.argsort(wanted[:, 0])  # sorted probes stay in the CPU's cache
        at = np.searchsorted(self._high, wanted[pending, 0])
        while len(pending):  # once, unless two keys share their first half
            live = at < len(self)
            live[live] = self._high[at[live]] == wanted[pending[live], 0]
            pending, at = pending[live], at[live]
            hit = self._low[at] == wanted[pending, 1]
            found[pending[hit]] = self._order[at[hit]]
            pending, at = pending[~hit], at[~hit] + 1
        return found

    def has(self, hashes: Hashes) -> np.ndarray:
        return self.find(hashes) >= 0
