"""removed.txt: the content hashes that were erased on request, which no later run may bring back.

The store keeps the list twice, and a hash in either copy counts, so losing one brings no picture back.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

from stores.errors import DamagedStore, Pool5Error
from stores.files import SPARES, atomic_path
from stores.keys import HASH, Hashes, KeyIndex, as_keys

FILE = "removed.txt"
T = TypeVar("T")


def copies(root: Path) -> tuple[Path, Path]:
    return root / FILE, root / SPARES / FILE


def lines(path: Path) -> set[str]:
    """The lines of one copy, whether they are hashes or not."""
    if not path.exists():
        return set()
    return set(path.read_text("utf-8-sig", "replace").lower().split())


def read(root: Path) -> frozenset[str]:
    states = [path.stat() for path in copies(root) if path.exists()]
    version = tuple((state.st_ino, state.st_size, state.st_ctime_ns) for state in states)
    return _read_cached(root, version)


@functools.lru_cache(maxsize=2)  # every lookup asks, and a blocklist can be long
def _read_cached(root: Path, version: tuple) -> frozenset[str]:
    path, spare = copies(root)
    hashes = frozenset(lines(path) | lines(spare))
    if not all(map(HASH.fullmatch, hashes)):
        raise DamagedStore(f"{path} has a line that is not a content hash. Run `pool5 verify --repair`.")
    return hashes


def write(root: Path, hashes: Iterable[str]) -> None:
    text = "".join(f"{value}\n" for value in sorted(hashes))
    for path in copies(root):
        with atomic_path(path) as temporary:
            temporary.write_text(text)


def add(root: Path, hashes: Iterable[str]) -> None:
    write(root, read(root).union(hashes))


def among(hashes: Hashes, removed: frozenset[str]) -> np.ndarray:
    """A mask of the hashes that are in `removed`."""
    return _index(removed).has(hashes)


@functools.lru_cache(maxsize=2)
def _index(removed: frozenset[str]) -> KeyIndex:
    return KeyIndex(as_keys(list(removed)))


def despite(root: Path, job: Callable[[frozenset[str]], T]) -> T:
    """Call `job` with the removed hashes, and call it again if it failed because a `remove` ran meanwhile."""
    while True:
        removed = read(root)
        try:
            return job(removed)
        except Pool5Error:
            if read(root) == removed:
                raise
