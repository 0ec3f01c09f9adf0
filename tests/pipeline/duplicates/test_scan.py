"""The near-duplicates that `remove` names."""

import numpy as np
import pytest

from pipeline.duplicates import scan
from pipeline.remove import remove
from stores import FeatureStore
from stores.upkeep.compact import compact
from tests.builders import build_store
from tests.pipeline.duplicates.builders import directions, store_of, turned


@pytest.fixture
def store(tmp_path):
    photos = directions(30)
    groups = {"photo": photos, "crop": turned(photos[:2], 0.85), "small": turned(photos[:2], 0.97, seed=2)}
    return store_of(tmp_path / "store", groups | {"alike": turned(photos[:1], 0.7, seed=3)}, shard_rows=7)


def paths(removal):
    return [path for content in removal.near_duplicates for path in content.paths]


@pytest.mark.parametrize("dry_run", [True, False])
def test_copies_are_named_closest_first_and_kept(store, dry_run):
    removal = remove("photo/0.jpg", store.root, dry_run=dry_run)
    assert paths(removal) == ["/crawl/small/0.jpg", "/crawl/crop/0.jpg"] and removal.not_compared == 0
    assert f"{store.hashes(['crop/0.jpg'])[0]}  /crawl/crop/0.jpg" in str(removal)
    assert len(FeatureStore(store.root).features("siglip", paths(removal))) == 2


def test_images_that_go_too_are_not_named(store):
    remove("crop/0.jpg", store.root)
    removal = remove(["photo/0.jpg", "small/0.jpg", "photo/9.jpg"], store.root)
    assert removal.near_duplicates == [] and "near-duplicates" not in str(removal)


def test_what_could_not_be_compared_is_counted(store, monkeypatch):
    monkeypatch.setattr(scan, "MOST_PAIRS", 35)
    removal = remove(["photo/0.jpg", "photo/1.jpg", "f" * 32], store.root)
    assert (len(removal.erased), len(removal.near_duplicates), removal.not_compared) == (2, 2, 2)
    assert "not looked for: 2" in str(removal)


def test_a_store_without_embeddings_still_erases(tmp_path):
    build_store(tmp_path / "bare", ["a.jpg"], {"inception": np.ones((1, 8))})
    removal = remove("a.jpg", tmp_path / "bare")
    assert (len(removal.erased), removal.not_compared) == (1, 1)


def test_a_scan_outlasts_a_compaction(store):
    query, expected = store.features("siglip", ["photo/1.jpg"]), ["photo/1.jpg", "small/1.jpg", "crop/1.jpg"]
    compact(store.root)
    assert list(scan.close_to(store, query)) == store.hashes(expected)
