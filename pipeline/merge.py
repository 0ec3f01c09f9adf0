"""The `merge` command. `stores.upkeep.merge` copies the stores, and this fills in tags and means and follows moves."""

import os
from collections.abc import Iterable

from pipeline import pooling
from pipeline.execution.recording.moved_files import follow_moves
from pipeline.tags import tagging
from stores import FeatureStore, manifest
from stores.catalog.writer import CatalogWriter
from stores.files import StrPath
from stores.upkeep.merge import Merged, merging


def merge(others: StrPath | Iterable[StrPath], store: StrPath = "store") -> Merged:
    """Bring other stores into this one, which is made if need be."""
    others = [others] if isinstance(others, str | os.PathLike) else list(others)
    target_exists = (manifest.locate(store) / manifest.FILE).exists()
    existing = [*others, store] if target_exists else others
    pooling.require_same_networks(list(map(FeatureStore, existing)))
    with merging(others, store) as result:
        merged = FeatureStore(store)
        tagging.fill(merged)
        pooling.fill_all_stored(merged)
        _follow_moved_files(merged, others)
    return result


def _follow_moved_files(merged: FeatureStore, others: list[StrPath]) -> None:
    """Another store may have seen, at a new place, files that this one has rows for at an old place."""
    merged_runs: set[str] = set()
    for other in others:
        merged_runs.update(FeatureStore(other).current_catalog().total(lambda part: part.runs))
    writer = CatalogWriter(merged.root)
    merged_parts = [name for name, part in writer.parts.items() if not merged_runs.isdisjoint(part.runs)]
    follow_moves(writer, merged_parts)
    writer.commit()
