"""`compact`: merges small shards and catalog parts, and drops the rows that a feature set has twice."""

from collections.abc import Iterator
from dataclasses import dataclass

from stores import manifest
from stores.catalog.writer import CatalogWriter
from stores.files import StrPath
from stores.sets import FeatureSet, TagSet
from stores.store import FeatureStore
from stores.upkeep import unnamed
from stores.upkeep.rewrite import KeptRows, rewrite

MERGED_BYTES = 256 << 20
MERGED_ROWS = 131_072  # `remove` rewrites a whole shard
MERGED_TAG_ROWS = 16_384
SMALL = 0.25  # of a merged shard; larger ones are left as they are


@dataclass(frozen=True)
class Compacted:
    """What `compact` did."""

    shards_before: int
    shards_after: int


def compact(store: StrPath = "store") -> Compacted:
    """Merge the small shards and catalog parts that daily runs leave, and each index into one file."""
    shards_before = 0
    shards_after = 0
    with manifest.writing(store):
        reader = FeatureStore(store)
        for name in reader.recipes:
            feature_set = reader.feature_set(name)
            feature_set.require_undamaged()
            shards_before += len(feature_set.refresh().files)
            rewrite(feature_set, _groups_to_merge(feature_set))
            feature_set.save_index(in_one_segment=True)
            shards_after += len(feature_set.refresh().files)
        writer = CatalogWriter(reader.root)
        writer.merge_small(writer.parts)
        writer.commit(in_one_segment=True)
        unnamed.drop_journal_if_all_named(reader)
    return Compacted(shards_before, shards_after)


def _groups_to_merge(feature_set: FeatureSet) -> Iterator[list[KeptRows]]:
    """The small shards in groups that fill one merged shard each, and every large shard alone."""
    most_rows = MERGED_TAG_ROWS if isinstance(feature_set, TagSet) else MERGED_ROWS
    group: list[KeptRows] = []
    group_share = 0.0
    for shard, in_use in feature_set.distinct():
        share = max(len(in_use) / most_rows, shard.size / MERGED_BYTES)  # of a merged shard
        if share >= SMALL:
            yield [KeptRows(shard, in_use)]
            continue
        if group_share + share > 1:
            yield group
            group = []
            group_share = 0.0
        group.append(KeptRows(shard, in_use))
        group_share += share
    if group:
        yield group


def drop_repeats(feature_set: FeatureSet) -> None:
    """From the shards that have come since the last call, drop the rows that older shards have too."""
    feature_set.save_index()
    index = feature_set.refresh()
    new_shards = index.files.where(index.files.ids >= index.deduplicated_below)
    rewrite(feature_set, ([KeptRows(shard, in_use)] for shard, in_use in feature_set.distinct(new_shards)))
    feature_set.save_index(deduplicated_below=index.next_id)
