"""Which contents need computing, and which task computes each."""

import threading
from collections.abc import Collection
from itertools import repeat
from pathlib import Path

import numpy as np

from stores import FeatureStore
from stores.index import Index, NewFile
from stores.keys import Hashes, packed

RECENT_CLAIMS = 100_000  # that are kept in a dictionary, at six times the memory


class HeldContents:
    """Which array sets hold a content, as far as their saved indexes knew when this was made."""

    def __init__(self, store: FeatureStore) -> None:
        names = [name for name, recipe in store.recipes.items() if recipe["kind"] == "array"]
        self._sets = {name: store.feature_set(name) for name in names}

    def look_up(self, hashes: Hashes) -> list[tuple[str, ...]]:
        columns = [feature_set.had(hashes).tolist() for feature_set in self._sets.values()]
        patterns = list(zip(*columns, strict=True)) if columns else [()] * len(hashes)
        names = {row: tuple(name for name, has in zip(self._sets, row, strict=True) if has) for row in set(patterns)}
        return list(map(names.__getitem__, patterns))


class Claims:
    """Gives each content to the first task that meets it. A task that runs again gets the same answers."""

    def __init__(self) -> None:
        self._recent: dict[str, int] = {}
        self._older = Index(Path())  # in memory, with a task's number in place of each row
        self._lock = threading.Lock()

    def __call__(self, task: int, hashes: Collection[str]) -> list[int]:
        with self._lock:
            if self._older.files:
                files, tasks = self._older.first(packed(list(hashes)))
                owners = np.where(files < 0, task, tasks).tolist()
            owners = list(map(self._recent.setdefault, hashes, owners if self._older.files else repeat(task)))
            if len(self._recent) >= RECENT_CLAIMS:
                keys, tasks = packed(list(self._recent)), np.array(list(self._recent.values()))
                self._older = self._older.with_files([NewFile(str(self._older.next_id), 0, keys, tasks)])
                self._recent = {}
        return owners
