"""Choosing the pictures that a task computes: those that neither the store nor another task already has."""

import functools
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline.execution.contents import StoredContents
from pipeline.items import UNKNOWN, Item, Refusal
from stores import catalog

if TYPE_CHECKING:
    from pipeline.execution.tasks.services import Services


class FeatureNeeds(NamedTuple):
    """What a run must add to a picture that some sets have already."""

    sets_to_compute: tuple[str, ...]
    catalog_value: str  # of the `features` column, once those are computed


@functools.cache
def _feature_needs(stored_in: tuple[str, ...], wanted: tuple[str, ...]) -> FeatureNeeds:
    to_compute = tuple(name for name in wanted if name not in stored_in)
    return FeatureNeeds(to_compute, ",".join(sorted({*stored_in, *wanted})))


class Deduplicator:
    """Picks the items that one task must compute, and remembers their hashes so that it picks no copy of them."""

    def __init__(
        self, parent: "Services", task: int, sets: tuple[str, ...], stored: StoredContents, picked: set[str]
    ) -> None:
        """`picked` has the hashes that earlier attempts at this task computed."""
        self._parent = parent
        self._task = task
        self._sets = sets
        self._stored = stored
        self._picked = picked

    def pick(self, group: list[Item]) -> list[Item]:
        """The items to compute. The others drop their bytes, and keep what their catalog rows need."""
        items = [item for item in group if item.content_hash]
        hashes = [str(item.content_hash) for item in items]

        # What does the store lack? An item that screening refused has no bytes, and needs nothing.
        for item, stored_in in zip(items, self._stored.sets_with(hashes), strict=True):
            if item.data:
                item.needs, item.features = _feature_needs(stored_in, self._sets)
        needs_features = np.array([bool(item.needs) for item in items], bool)

        # Of all the run's tasks, the first to claim a hash computes it.
        is_removed, owners = self._parent.claim(hashes, needs_features)
        for item in compress(items, is_removed):
            item.refuse(Refusal(catalog.REMOVED, catalog.IGNORED))
            item.header = UNKNOWN

        to_compute = []
        for item, content_hash, owner in zip(items, hashes, owners, strict=True):
            if owner == self._task and content_hash not in self._picked:
                self._picked.add(content_hash)
                item.computed = True
                to_compute.append(item)
            else:
                item.owner = owner
                item.drop_bytes()
        return to_compute
