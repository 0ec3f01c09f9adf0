"""NAME-mean: a map's mean over its regions, as a feature set of its own."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from pipeline import pooling
from pipeline.merge import merge
from pipeline.networks.backbone import Backbone
from pipeline.specs import choose
from stores import FeatureStore, InputError, Pool5Error, manifest
from stores.upkeep.export import export
from stores.upkeep.remove import remove
from stores.upkeep.verify import verify
from tests.builders import build_store
from tests.pipeline.pictures import assert_same, jpeg, write, write_tiny_weights


def assert_means(root, paths):
    store = FeatureStore(root)
    maps, means = store.features("resnet50", paths), store.features("resnet50-mean", paths)
    assert means.dtype == np.float16 and len(store.arrays("resnet50-mean")) == len(paths)
    np.testing.assert_allclose(means, maps.mean((1, 2), dtype=np.float32), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_mean_and_its_map_take_one_pass_whichever_a_picture_lacks(dtype, extract, crawl, tmp_path, monkeypatch):
    extract(crawl, features="resnet50-mean")
    assert list(FeatureStore(tmp_path / "store").recipes) == ["resnet50-mean"]
    write(crawl, {"0a.jpg": jpeg(7), "3a.jpg": jpeg(8)})
    passes = Counter()

    def counted(self, pictures, real=Backbone.__call__):
        passes.update(picture.numpy().tobytes() for picture in pictures if self.batch == 3)
        return real(self, pictures)

    monkeypatch.setattr(Backbone, "__call__", counted)
    monkeypatch.setattr("pipeline.networks.engine.Engine._batch_for", lambda self, spec: 3)
    extract(crawl, features="resnet50", dtype=dtype)  # the stored mean keeps step unasked
    assert set(passes.values()) == {1}
    store, paths = FeatureStore(tmp_path / "store"), sorted(crawl.iterdir())
    assert len(store.arrays("resnet50-mean")) == 8
    assert_same(store.features("resnet50-mean", paths), store.features("resnet50", paths).mean((1, 2), dtype="f4"))


def test_it_is_filled_from_stored_maps_with_no_file_read(extract, crawl, tmp_path):
    extract(crawl)
    summary = extract(crawl, features="resnet50-mean", weights=tmp_path / "no weights")
    assert (summary.computed, summary.unchanged) == (0, 6)
    assert_means(tmp_path / "store", sorted(crawl.iterdir()))
    assert not verify(tmp_path / "store").problems


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_filling_goes_on_where_it_stopped(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(pooling, "SHARD_ROWS", 8)
    monkeypatch.setattr(pooling, "READ_BYTES", 600)
    paths, maps = [f"{number}.jpg" for number in range(23)], np.random.default_rng(0).random((23, 2, 2, 16))
    store = build_store(tmp_path, paths, {"resnet50": maps}, shard_rows=5, dtype=dtype)
    manifest.register(tmp_path, "resnet50-mean", {"kind": "array", "shape": [16], "dtype": "float16"})
    assert pooling.write_means(store, "resnet50-mean", [store.hashes(paths[3:7])]) == 4
    assert pooling.write_means(store, "resnet50-mean", pooling.hashes_to_fill(store, "resnet50-mean")) == 19
    assert list(pooling.hashes_to_fill(store, "resnet50-mean")) == []
    assert_means(tmp_path, paths)


@pytest.mark.parametrize(("stored", "asked"), [("resnet50", "resnet50-mean"), ("resnet50-mean", "resnet50")])
def test_a_map_and_its_mean_cannot_have_different_weights(stored, asked, tmp_path):
    recipe = json.loads(json.dumps(choose(stored, None, {})[stored].recipe())) | {"weights_hash": "of others"}
    with pytest.raises(InputError, match="weights_hash"):
        choose(asked, None, {stored: recipe}, write_tiny_weights(tmp_path))


def store_of_maps(root, *names, source="/crawl", **recipe):
    """Three pictures, with the true recipes of the sets but for `recipe`."""
    paths, specs = [f"{source[1:]}{number}.jpg" for number in range(3)], choose(names, None, {})
    arrays = {name: np.random.default_rng(0).random((3, *spec.shape)) for name, spec in specs.items()}
    build_store(root, paths, arrays, source=source)
    sets = {name: {"recipe": spec.recipe() | recipe, "computed_with": []} for name, spec in specs.items()}
    manifest.write(root, manifest.read(root) | {"feature_sets": sets})
    return paths


def test_a_filled_set_that_goes_missing_is_noticed_and_filled_again(tmp_path):
    root, specs = tmp_path / "store", choose("resnet50-mean", None, {})
    paths = store_of_maps(root, "resnet50")
    pooling.fill(FeatureStore(root), specs)
    shutil.rmtree(root / "resnet50-mean")
    assert "resnet50-mean: no row for 3" in verify(root).problems[0]
    with pytest.raises(Pool5Error, match="resnet50-mean"):
        export(tmp_path / "out.parquet", root)
    with pytest.raises(Pool5Error, match="Mount it"):
        remove(paths[:1], root)
    verify(root, repair=True)
    assert pooling.fill(FeatureStore(root), specs) == 2
    assert_means(root, paths[1:])
    assert not verify(root).problems


def test_a_dry_run_counts_what_is_filled_as_space_and_not_as_work(extract, crawl, tmp_path):
    extract(crawl)
    write(tmp_path / "next", {"copy.jpg": jpeg(0)})
    rerun, copy = (extract(images, features="resnet50-mean", dry_run=True) for images in (crawl, tmp_path / "next"))
    assert (rerun.unchanged, rerun.to_compute, copy.to_compute) == (6, 0, 0)
    assert 6 * 4096 < rerun.bytes_needed < copy.bytes_needed < 7 * 4096


def test_a_merge_fills_the_pooled_set_that_one_side_lacked(tmp_path):
    paths = store_of_maps(tmp_path / "a", "resnet50", source="/a")
    pooling.fill(FeatureStore(tmp_path / "a"), choose("resnet50-mean", None, {}))
    paths += store_of_maps(tmp_path / "b", "resnet50", source="/b")
    merge(tmp_path / "b", tmp_path / "a")
    assert_means(tmp_path / "a", paths)
    assert not verify(tmp_path / "a").problems


def test_a_map_is_not_merged_with_the_mean_of_other_weights(tmp_path):
    store_of_maps(tmp_path / "a", "resnet50", source="/a", weights_hash="one")
    store_of_maps(tmp_path / "b", "resnet50-mean", source="/b", weights_hash="another")
    for others, store in (["a"], "b"), (["b"], "a"), (["a", "b"], "new"):
        with pytest.raises(InputError, match=r"Nothing was merged.*weights_hash"):
            merge([tmp_path / name for name in others], tmp_path / store)
