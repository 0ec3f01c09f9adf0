"""Replaces shards by new ones with some of their rows. The caller holds the store's lock.

New shards are always written before the old ones are deleted, so a crash or a concurrent reader may meet a row twice,
but never misses one.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stores.files import sync
from stores.index import EntryFlags
from stores.sets import KEYS_AT_ONCE, FeatureSet


class KeptRows(NamedTuple):
    """A shard of either type, and a mask of its rows that stay."""

    shard: Any
    mask: np.ndarray


def rewrite(feature_set: FeatureSet, groups: Iterable[list[KeptRows]]) -> None:
    """Replace each group of shards by one shard of their kept rows."""
    written: set[str] = set()  # a shard is named after its keys, so a new one can take an old one's name
    unindexed_rows = 0
    unsynced_folders: set[Path] = set()  # synced together, as a sync takes far longer than a deletion

    def commit() -> None:
        while unsynced_folders:
            sync(unsynced_folders.pop())
        feature_set.save_index()

    for group in groups:
        if len(group) == 1 and group[0].mask.all():
            continue
        pieces = [shard.take(np.flatnonzero(mask)) for shard, mask in group if mask.any()]
        if pieces:
            written.add(feature_set.shard_type.write(feature_set.folder, pieces).name)
            unindexed_rows += sum(mask.sum() for _, mask in group)
        for shard, _ in group:
            if shard.path.name not in written:
                shard.path.unlink()
                unsynced_folders.add(shard.path.parent)
        if unindexed_rows >= KEYS_AT_ONCE:  # or else each reader would index the new shards for itself
            commit()
            unindexed_rows = 0
    commit()


def drop_rows(feature_set: FeatureSet, dropped: EntryFlags) -> None:
    """Drop the flagged rows. A shard that loses all of its rows is deleted unread."""
    groups = ([KeptRows(feature_set.shard(name), ~flags)] for name, flags in dropped.by_file())
    rewrite(feature_set, groups)
