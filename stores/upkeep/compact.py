"""Rewriting shards: merging small ones and dropping rows.

New shards are always written before the old ones go, so a crash or a concurrent reader meets some
rows twice and never none.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stores import catalog, manifest
from stores.files import StrPath, sync
from stores.sets import FeatureSet, TagSet
from stores.store import FeatureStore
from stores.upkeep.unnamed import drop_spent_journal

SMALL_BYTES = 128 << 20
MERGED_BYTES = 512 << 20
MERGED_TAG_ROWS = 16_384  # reading one image's tags decodes its whole file
Kept = tuple[Any, np.ndarray]  # a shard, and a mask of the rows to keep


@dataclass(frozen=True)
class Compacted:
    shards_before: int
    shards_after: int


def rewrite(feature_set: FeatureSet, groups: Iterable[list[Kept]]) -> None:
    """Replace each group of shards by one shard of their kept rows."""
    written: set[Path] = set()  # a shard is named after its keys, so a new one can take an old one's name
    for group in list(groups):
        if len(group) == 1 and group[0][1].all():
            continue
        if parts := [shard.take(np.flatnonzero(keep)) for shard, keep in group if keep.any()]:
            written.add(feature_set.shard_type.merge(feature_set.folder, parts))
        for shard, _ in group:
            if shard.path not in written:
                shard.path.unlink()
        sync(feature_set.folder)
    feature_set.refresh()


def drop_repeats(feature_set: FeatureSet) -> None:
    rewrite(feature_set, ([kept] for kept in feature_set.distinct()))


def _merges(feature_set: FeatureSet) -> Iterator[list[Kept]]:
    tags = isinstance(feature_set, TagSet)
    small, merged = (MERGED_TAG_ROWS // 4, MERGED_TAG_ROWS) if tags else (SMALL_BYTES, MERGED_BYTES)
    group: list[Kept] = []
    total = 0
    for shard, keep in feature_set.distinct():
        size = len(shard.keys) if tags else shard.size
        if size >= small:
            yield [(shard, keep)]
            continue
        if total + size > merged:
            yield group
            group, total = [], 0
        group.append((shard, keep))
        total += size
    if group:
        yield group


def compact(store: StrPath = "store") -> Compacted:
    """Merge the small shards that daily runs leave."""
    before = after = 0
    with manifest.writing(store):
        reader = FeatureStore(store)
        for name in reader.recipes:
            feature_set = reader.feature_set(name)
            if feature_set.damage:
                raise feature_set.damage[0]
            before += len(feature_set.shards)
            rewrite(feature_set, _merges(feature_set))
            after += len(feature_set.shards)
        if not catalog.is_folded(reader.root):
            catalog.rewrite(reader.root, reader.catalog())
        drop_spent_journal(reader)
    return Compacted(before, after)
