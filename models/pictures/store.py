"""The store as a model sees it. There may be none."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from stores import FeatureStore, manifest, removals


class OptionalStore:
    """A store that is opened on first use. Text-only models and deployed runs work without one."""

    def __init__(self, path: Path | str) -> None:
        self.path = manifest.locate(path)

    @property
    def exists(self) -> bool:
        return (self.path / manifest.FILE).exists()

    @cached_property
    def opened(self) -> FeatureStore:
        """Raises an error that names the remedy if there is no store."""
        return FeatureStore(self.path)

    def has_set(self, name: str) -> bool:
        return self.exists and name in self.opened.recipes

    def has_features(self, name: str, contents: Sequence[str]) -> np.ndarray:
        """For each content hash, whether this feature set has a row for it."""
        if not self.has_set(name):
            return np.zeros(len(contents), bool)
        return self.opened.feature_set(name).has(contents)

    def removed(self) -> frozenset[str]:
        """The content hashes that `pool5 remove` has erased."""
        return removals.read(self.path) if self.exists else frozenset()
