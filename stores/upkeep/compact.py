"""Rewriting shards: merging small ones and dropping rows.

New shards are always written before the old ones go, so a crash or a concurrent reader meets some
rows twice and never none.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stores import manifest
from stores.catalog.writer import CatalogWriter
from stores.files import StrPath, sync
from stores.index import Marks
from stores.sets import KEYS_AT_ONCE, FeatureSet, TagSet
from stores.store import FeatureStore
from stores.upkeep.unnamed import drop_spent_journal

MERGED_BYTES = 256 << 20
MERGED_ROWS = 131_072  # `remove` rewrites a whole shard
MERGED_TAG_ROWS = 16_384
SMALL = 0.25  # of a merged shard; larger ones are left as they are
Kept = tuple[Any, np.ndarray]  # a shard, and a mask of the rows to keep


@dataclass(frozen=True)
class Compacted:
    """What `compact` did."""

    shards_before: int
    shards_after: int


def rewrite(feature_set: FeatureSet, groups: Iterable[list[Kept]]) -> None:
    """Replace each group of shards by one shard of their kept rows. The caller holds the store's lock."""
    written: set[str] = set()  # a shard is named after its keys, so a new one can take an old one's name
    unindexed = 0
    for group in groups:
        if len(group) == 1 and group[0][1].all():
            continue
        if parts := [shard.take(np.flatnonzero(keep)) for shard, keep in group if keep.any()]:
            written.add(feature_set.shard_type.merge(feature_set.folder, parts).name)
            unindexed += sum(keep.sum() for _, keep in group)
        old = [shard.path for shard, _ in group if shard.path.name not in written]
        for path in old:
            path.unlink()
        for folder in {path.parent for path in old}:
            sync(folder)
        if parts and unindexed >= KEYS_AT_ONCE:  # or else each reader would index the new shards for itself
            feature_set.save_index()
            unindexed = 0
    feature_set.save_index()


def drop_rows(feature_set: FeatureSet, doomed: Marks) -> None:
    """A shard that loses every row is deleted unread."""
    rewrite(feature_set, ([(feature_set.shard(name), ~marked)] for name, marked in doomed.by_file()))


def drop_repeats(feature_set: FeatureSet) -> None:
    """From the shards that have come since the last call, drop the rows that older shards have too."""
    feature_set.save_index()
    index = feature_set.refresh()
    rewrite(feature_set, ([kept] for kept in feature_set.distinct(index.files.where(index.files.ids >= index.tidied))))
    feature_set.save_index(tidied=index.next_id)


def _merges(feature_set: FeatureSet) -> Iterator[list[Kept]]:
    most_rows = MERGED_TAG_ROWS if isinstance(feature_set, TagSet) else MERGED_ROWS
    group: list[Kept] = []
    total = 0.0
    for shard, keep in feature_set.distinct():
        share = max(len(keep) / most_rows, shard.size / MERGED_BYTES)  # of a merged shard
        if share >= SMALL:
            yield [(shard, keep)]
            continue
        if total + share > 1:
            yield group
            group, total = [], 0
        group.append((shard, keep))
        total += share
    if group:
        yield group


def compact(store: StrPath = "store") -> Compacted:
    """Merge the small shards and catalog parts that daily runs leave, and each index into one file."""
    before = after = 0
    with manifest.writing(store):
        reader = FeatureStore(store)
        for name in reader.recipes:
            feature_set = reader.feature_set(name)
            if damage := feature_set.damage:
                raise damage[0]
            before += len(feature_set.refresh().files)
            rewrite(feature_set, _merges(feature_set))
            feature_set.save_index(in_one_segment=True)
            after += len(feature_set.refresh().files)
        catalog = CatalogWriter(reader.root)
        catalog.merge_small(catalog.parts)
        catalog.commit(in_one_segment=True)
        drop_spent_journal(reader)
    return Compacted(before, after)
