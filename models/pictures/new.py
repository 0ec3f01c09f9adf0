"""The features of pictures that no store has, kept for the length of one call."""

from collections.abc import Mapping
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from pipeline.networks.spec import MEAN
from stores import Tag
from stores.manifest import DEFAULT_TAGS

MOST_IN_MEMORY = 1024  # pictures; the features of more go to a temporary file


class NewPictures:
    """By content hash."""

    def __init__(self) -> None:
        self._rows: dict[str, int] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._tags: list[list[Tag]] = []

    def __contains__(self, content: str) -> bool:
        return content in self._rows

    def add(self, contents: list[str], found: Mapping[str, Any], most: int) -> None:
        """`found` is what `pipeline.embed` gave for these contents. `most` pictures will be added in all."""
        start = len(self._rows)
        self._tags += found.get(DEFAULT_TAGS, [])
        for name, values in found.items():
            if isinstance(values, np.ndarray):
                if name not in self._arrays:
                    self._arrays[name] = _room(most, values.shape[1:])
                self._arrays[name][start : start + len(contents)] = values
        self._rows.update({content: row for row, content in enumerate(contents, start)})

    def features(self, name: str, content: str) -> np.ndarray:
        """A map and its pooled set stand in for each other, as a run that has only one of them reads only means."""
        row = self._rows[content]
        if name in self._arrays:
            return self._arrays[name][row]
        if name.endswith(MEAN):
            return self._arrays[name.removesuffix(MEAN)][row].mean(axis=(0, 1), dtype=np.float32)
        return self._arrays[name + MEAN][row]

    def tags(self, content: str) -> list[Tag]:
        return self._tags[self._rows[content]]


def _room(count: int, shape: tuple[int, ...]) -> np.ndarray:
    if count <= MOST_IN_MEMORY:
        return np.empty((count, *shape), np.float16)
    with TemporaryFile() as file:
        return np.memmap(file, np.float16, "w+", shape=(count, *shape))
