"""`merge` as users meet it: the store's own, and then tags for the images that only one side had a tag set for."""

import os
from collections.abc import Iterable

from pipeline.tags import tagging
from stores import FeatureStore
from stores.files import StrPath
from stores.upkeep.merge import Merged, merging


def merge(others: StrPath | Iterable[StrPath], store: StrPath = "store") -> Merged:
    """Bring other stores into this one, which is made if need be."""
    others = [others] if isinstance(others, str | os.PathLike) else list(others)
    with merging(others, store) as result:
        tagging.fill(FeatureStore(store))
    return result
