"""Embeddings by key: within the process, and on disk in the folder that POOL5_TEXT_CACHE names."""

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

LIMIT = 500_000  # embeddings kept from one call to the next, while bounded
KEYS_PER_PASS = 8192  # embedded together; bounds the tokenizer's memory
CHECKSUM_BYTES = 8
# The file is sound, but cannot be used just now.
PASSING_FAULTS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_READONLY", "SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_IOERR")

log = logging.getLogger("pool5")

Embed = Callable[[list[bytes]], np.ndarray]


class Memo:
    """The embeddings that this process has made or read."""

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
    path = Path(folder, "embeddings.sqlite")
    found: dict[bytes, np.ndarray] = {}
    with _going_on_without(path), _opened(path) as database:
        for key in keys:
            for (value,) in database.execute("SELECT value FROM checked_vectors WHERE key = ?", (key,)):
                if isinstance(value, bytes) and value == _with_checksum(key, value[:-CHECKSUM_BYTES]):
                    found[key] = np.frombuffer(value[:-CHECKSUM_BYTES], np.float16)
    if missing := [key for key in keys if key not in found]:
        found |= zip(missing, embed(missing), strict=True)
        with _going_on_without(path), _opened(path) as database:
            rows = ((key, _with_checksum(key, found[key].tobytes())) for key in missing)
            database.executemany("INSERT OR REPLACE INTO checked_vectors VALUES (?, ?)", rows)
    return found


def _with_checksum(key: bytes, vector: bytes) -> bytes:
    """SQLite does not notice changed bytes within a value."""
    return vector + xxhash.xxh3_64_digest(key + vector)


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS checked_vectors (key BLOB PRIMARY KEY, value BLOB)")
        yield database


@contextmanager
def _going_on_without(path: Path) -> Iterator[None]:
    """The cache only saves time, so none of its faults ends a command. A damaged one is started anew."""
    try:
        yield
    except (sqlite3.Error, OSError, UnicodeError) as error:
        name = getattr(error, "sqlite_errorname", None) or ""
        if isinstance(error, OSError) or name.startswith(PASSING_FAULTS):
            log.warning(f"Going on without the text cache {path} ({error}).")
            return
        log.warning(f"The text cache {path} is damaged ({error}), so its texts are embedded again.")
        with suppress(OSError):
            path.unlink()
