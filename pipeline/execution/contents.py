"""Computing each distinct picture once: which content hashes the store has, and which task computes each new one."""

import threading
from collections.abc import Callable, Collection
from itertools import compress
from pathlib import Path

import numpy as np

from stores import FeatureStore, removals
from stores.index import Index, NewFile
from stores.keys import Hashes, packed

RECENT_CLAIMS = 100_000  # that are kept in a dictionary, which takes six times the memory of the index

Claim = Callable[[int, list[str]], list[int]]  # (task, hashes) -> the task that computes each hash


class StoredContents:
    """Says which array sets have a content hash, as their saved indexes stood when this object was made."""

    def __init__(self, store: FeatureStore) -> None:
        names = [name for name, recipe in store.recipes.items() if recipe["kind"] == "array"]
        self._sets = {name: store.feature_set(name) for name in names}

    def sets_with(self, hashes: Hashes) -> list[tuple[str, ...]]:
        """For each hash, the names of the sets that have it."""
        if not self._sets:
            return [()] * len(hashes)
        flags_by_set = [feature_set.had(hashes).tolist() for feature_set in self._sets.values()]
        flags_by_hash = list(zip(*flags_by_set, strict=True))
        names = {flags: tuple(compress(self._sets, flags)) for flags in set(flags_by_hash)}
        return [names[flags] for flags in flags_by_hash]


class Claims:
    """Remembers the first task that asks for each hash, which is its owner. A task that runs again keeps its hashes."""

    def __init__(self) -> None:
        self._recent: dict[str, int] = {}
        self._older = Index(Path())  # in memory, with a task's number in place of each row number
        self._lock = threading.Lock()

    def __call__(self, task: int, hashes: Collection[str]) -> list[int]:
        """The owner of each hash. `task` becomes the owner of those that had none."""
        with self._lock:
            owners = list(map(self._recent.setdefault, hashes, self._older_owners(hashes, default=task)))
            if len(self._recent) >= RECENT_CLAIMS:
                self._move_recent_to_index()
        return owners

    def _older_owners(self, hashes: Collection[str], default: int) -> list[int]:
        if not self._older.files:
            return [default] * len(hashes)
        files, tasks = self._older.first(packed(list(hashes)))
        return np.where(files < 0, default, tasks).tolist()

    def _move_recent_to_index(self) -> None:
        keys = packed(list(self._recent))
        tasks = np.array(list(self._recent.values()))
        self._older = self._older.with_files([NewFile(str(self._older.next_id), 0, keys, tasks)])
        self._recent = {}


class ClaimUnlessRemoved:
    """Claims a task's hashes for it, but for those that `pool5 remove` has banned from the store."""

    def __init__(self, store: Path, claim: Claim) -> None:
        self._removed = removals.read(store)
        self._claim = claim

    def __call__(self, task: int, hashes: list[str], needs_features: np.ndarray) -> tuple[np.ndarray, list[int | None]]:
        """For each hash, whether it is banned, and its owner. Only a hash that needs features gets an owner."""
        is_removed = removals.among(hashes, self._removed)
        to_claim = needs_features & ~is_removed
        owners = np.full(len(hashes), None)
        if to_claim.any():
            owners[to_claim] = self._claim(task, list(compress(hashes, to_claim.tolist())))
        return is_removed, owners.tolist()
