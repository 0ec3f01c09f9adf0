"""`merge` as users meet it: the store's own, and then the tags and means that one side lacked, and moved crawls."""

import os
from collections.abc import Iterable

from pipeline import pooling
from pipeline.execution import moves
from pipeline.tags import tagging
from stores import FeatureStore, manifest
from stores.catalog.writer import CatalogWriter
from stores.files import StrPath
from stores.upkeep.merge import Merged, merging


def merge(others: StrPath | Iterable[StrPath], store: StrPath = "store") -> Merged:
    """Bring other stores into this one, which is made if need be."""
    others = [others] if isinstance(others, str | os.PathLike) else list(others)
    stores = [*others, store] if (manifest.locate(store) / manifest.FILE).exists() else others
    pooling.require_same_networks(list(map(FeatureStore, stores)))
    with merging(others, store) as result:
        reader = FeatureStore(store)
        tagging.fill(reader)
        pooling.fill_stored(reader)
        writer = CatalogWriter(reader.root)
        brought = {
            run for other in others for run in FeatureStore(other).current_catalog().total(lambda part: part.runs)
        }
        moves.follow(writer, [name for name, part in writer.parts.items() if not brought.isdisjoint(part.runs)])
        writer.commit()
    return result
