"""The features of pictures that no store has, kept for the length of one call."""

from collections.abc import Mapping
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from pipeline.networks.spec import map_and_mean
from stores import Tag
from stores.manifest import DEFAULT_TAGS

MOST_IN_MEMORY = 1024  # pictures; the features of more go to a temporary file


class NewPictures:
    """The features and tags of up to `capacity` pictures, by content hash."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: dict[str, int] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._tags: list[list[Tag]] = []

    def __contains__(self, content: str) -> bool:
        return content in self._rows

    def add(self, contents: list[str], features: Mapping[str, Any]) -> None:
        """`features` is what `pipeline.embed` gave for these contents."""
        start = len(self._rows)
        self._tags += features.get(DEFAULT_TAGS, [])
        for name, values in features.items():
            if isinstance(values, np.ndarray):
                if name not in self._arrays:
                    self._arrays[name] = _allocate(self._capacity, values.shape[1:])
                self._arrays[name][start : start + len(contents)] = values
        self._rows.update({content: row for row, content in enumerate(contents, start)})

    def features(self, name: str, content: str) -> np.ndarray:
        """A map and its pooled set stand in for each other, as a run that has only one of them reads only means."""
        row = self._rows[content]
        if name in self._arrays:
            return self._arrays[name][row]
        map_name, mean_name = map_and_mean(name)
        if name == mean_name:
            return self._arrays[map_name][row].mean(axis=(0, 1), dtype=np.float32)
        return self._arrays[mean_name][row]

    def tags(self, content: str) -> list[Tag]:
        return self._tags[self._rows[content]]


def _allocate(count: int, shape: tuple[int, ...]) -> np.ndarray:
    if count <= MOST_IN_MEMORY:
        return np.empty((count, *shape), np.float16)
    with TemporaryFile() as file:
        return np.memmap(file, np.float16, "w+", shape=(count, *shape))
