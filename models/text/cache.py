"""Embeddings by key: within the process, and on disk in the folder that POOL5_TEXT_CACHE names."""

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

LIMIT = 500_000  # embeddings kept from one call to the next, while bounded
KEYS_PER_PASS = 8192  # embedded together; bounds the tokenizer's memory

Embed = Callable[[list[bytes]], np.ndarray]


class Memo:
    def __init__(self) -> None:
        self.bounded = True
        self._rows: dict[bytes, np.ndarray] = {}

    def missing(self, keys: Sequence[bytes]) -> list[bytes]:
        """The distinct keys that have no embedding here."""
        if self.bounded and len(self._rows) > LIMIT:
            self._rows.clear()
        return [key for key in dict.fromkeys(keys) if key not in self._rows]

    def fill(self, keys: list[bytes], embed: Embed) -> None:
        for start in range(0, len(keys), KEYS_PER_PASS):
            self._rows |= _through_disk(keys[start : start + KEYS_PER_PASS], embed)

    def stack(self, keys: Sequence[bytes]) -> np.ndarray:
        return np.stack([self._rows[key] for key in keys])


def _through_disk(keys: list[bytes], embed: Embed) -> dict[bytes, np.ndarray]:
    if not (folder := os.environ.get("POOL5_TEXT_CACHE")):
        return dict(zip(keys, embed(keys), strict=True))
    os.makedirs(folder, exist_ok=True)
    with closing(sqlite3.connect(Path(folder, "embeddings.sqlite"), timeout=60)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, value BLOB)")
        found = {
            key: np.frombuffer(value, np.float16)
            for key in keys
            for (value,) in database.execute("SELECT value FROM vectors WHERE key = ?", (key,))
        }
        if missing := [key for key in keys if key not in found]:
            found |= zip(missing, embed(missing), strict=True)
            with database:
                rows = ((key, found[key].tobytes()) for key in missing)
                database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)
    return found
