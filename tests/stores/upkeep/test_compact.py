from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stores import (
    DamagedStore,
    FeatureStore,
)
from stores.shards import write_shard
from stores.upkeep import compact
from tests.stores.builders import MAPS, PATHS, flip


def test_compact_merges_shards_under_readers(store, monkeypatch):
    write_shard(store.root / "vgg16", store.hashes(PATHS[2:7]), MAPS[2:7])  # as an interrupted compact leaves
    selection, tags = store.select("vgg16", store.hashes(PATHS)), store.tags(PATHS)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(compact.compact, store.root)
        while not running.done():
            np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", PATHS), MAPS)
    assert running.result() == compact.Compacted(10, 3)
    np.testing.assert_array_equal(selection.read(), MAPS)
    np.testing.assert_array_equal(store.features("vgg16", PATHS), MAPS)
    assert store.tags(PATHS) == tags and len(store.arrays("vgg16")) == 12
    assert compact.compact(store.root) == compact.Compacted(3, 3)


def test_compact_never_gives_a_damaged_row_a_new_checksum(store):
    flip(next(store.root.glob("vgg16/*.h5")), -1)
    with pytest.raises(DamagedStore):
        compact.compact(store.root)
