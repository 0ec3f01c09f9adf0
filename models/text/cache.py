"""Embeddings by key: within the process, and on disk in the folder that POOL5_TEXT_CACHE names."""

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

LIMIT = 500_000  # embeddings kept from one call to the next, except in training
KEYS_PER_PASS = 8192  # embedded together; bounds the tokenizer's memory
CHECKSUM_BYTES = 8
# With these, the file is sound but cannot be used just now.
TRANSIENT_FAULTS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_READONLY", "SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_IOERR")

log = logging.getLogger("pool5")

Embed = Callable[[list[bytes]], np.ndarray]


class EmbeddingCache:
    """The embeddings that this process has made or read."""

    def __init__(self) -> None:
        self._rows: dict[bytes, np.ndarray] = {}

    def count_missing(self, keys: Sequence[bytes]) -> int:
        return sum(key not in self._rows for key in set(keys))

    def get(self, keys: Sequence[bytes], embed: Embed, keep_all: bool = False) -> np.ndarray:
        """A row for each key, calling `embed` for those that are missing. Several threads may call it at once."""
        if len(self._rows) > LIMIT and not keep_all:
            self._rows = {}  # and not `clear`, as another thread may be reading the old dict
        rows = self._rows
        missing = [key for key in dict.fromkeys(keys) if key not in rows]
        for start in range(0, len(missing), KEYS_PER_PASS):
            rows.update(_read_or_embed(missing[start : start + KEYS_PER_PASS], embed))
        return np.stack([rows[key] for key in keys])


def _read_or_embed(keys: list[bytes], embed: Embed) -> dict[bytes, np.ndarray]:
    folder = os.environ.get("POOL5_TEXT_CACHE")
    if not folder:
        return dict(zip(keys, embed(keys), strict=True))
    path = Path(folder, "embeddings.sqlite")
    found = _read_from_disk(path, keys)
    missing = [key for key in keys if key not in found]
    if missing:
        new = dict(zip(missing, embed(missing), strict=True))
        _write_to_disk(path, new)
        found |= new
    return found


def _read_from_disk(path: Path, keys: list[bytes]) -> dict[bytes, np.ndarray]:
    found = {}
    with _surviving_faults(path), _opened(path) as database:
        for key in keys:
            row = database.execute("SELECT value FROM checked_vectors WHERE key = ?", (key,)).fetchone()
            if row is None or not isinstance(row[0], bytes):
                continue
            vector = row[0][:-CHECKSUM_BYTES]
            if row[0] == _with_checksum(key, vector):
                found[key] = np.frombuffer(vector, np.float16)
    return found


def _write_to_disk(path: Path, embeddings: dict[bytes, np.ndarray]) -> None:
    rows = ((key, _with_checksum(key, vector.tobytes())) for key, vector in embeddings.items())
    with _surviving_faults(path), _opened(path) as database:
        database.executemany("INSERT OR REPLACE INTO checked_vectors VALUES (?, ?)", rows)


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
def _surviving_faults(path: Path) -> Iterator[None]:
    """The cache only saves time, so none of its faults ends a command. A damaged one is started anew."""
    try:
        yield
    except (sqlite3.Error, OSError, UnicodeError) as error:
        name = getattr(error, "sqlite_errorname", None) or ""
        if isinstance(error, OSError) or name.startswith(TRANSIENT_FAULTS):
            log.warning(f"Going on without the text cache {path} ({error}).")
            return
        log.warning(f"The text cache {path} is damaged ({error}), so its texts are embedded again.")
        with suppress(OSError):
            path.unlink()
