import os
import random
import shutil

import h5py
import numpy as np
import pytest

from stores import (
    DamagedStore,
    FeatureStore,
    Pool5Error,
    hdf5,
    parquet,
    shards,
)
from stores.upkeep import compact
from stores.upkeep.verify import verify
from tests.builders import build_store
from tests.stores.builders import MAPS, PATHS, flip


@pytest.mark.parametrize(
    ("harm", "kept"),
    [
        (lambda path: path.unlink(), 8),
        (lambda path: os.truncate(path, 0), 8),
        (lambda path: os.truncate(path, path.stat().st_size - 1), 11),
        (lambda path: flip(path, -1), 11),
        (lambda path: flip(path, path.read_bytes().index(h5py.File(path)["keys"][1])), 11),
        (lambda path: flip(path, 12), 12),
    ],
    ids=["missing", "empty", "short", "a value", "a key", "our header"],
)
def test_damage_is_an_error_on_read_and_repair_keeps_every_sound_row(harm, kept, store):
    harm(next(store.root.glob("vgg16/*.h5")))
    with pytest.raises(Pool5Error, match="verify"):
        FeatureStore(store.root).features("vgg16", PATHS)
    assert "vgg16" in verify(store.root).problems[0]
    assert verify(store.root, repair=True).problems and not verify(store.root).problems
    store = FeatureStore(store.root)
    sound = store.arrays("vgg16").has(store.hashes(PATHS))
    assert sound.sum() == kept
    np.testing.assert_array_equal(store.features("vgg16", np.array(PATHS)[sound]), MAPS[sound])


def test_no_flipped_bit_gives_wrong_values(store):
    chance = random.Random(0)
    tags = store.tags(PATHS)
    files = ["vgg16/*", "tags/*", "catalog/*.parquet", "catalog/*.gz", ".index/catalog/rows/*"]
    files += [f".index/{name}/*.{suffix}" for name in ("vgg16", "catalog") for suffix in ("keys", "gz")]
    for path in [max(store.root.glob(pattern)) for pattern in files]:
        whole = path.read_bytes()
        for at in [*chance.sample(range(min(200, len(whole))), 5), *chance.sample(range(len(whole)), 20)]:
            flip(path, at)
            try:
                reader = FeatureStore(store.root)
                np.testing.assert_array_equal(reader.features("vgg16", PATHS), MAPS)
                assert reader.tags(PATHS) == tags
            except Pool5Error:
                assert verify(store.root).problems
            path.write_bytes(whole)


def test_repair_keeps_the_readable_part_of_a_catalog(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP", 4)
    store = build_store(tmp_path, PATHS, {"vgg16": MAPS})
    shutil.rmtree(tmp_path / ".spare")
    path = max(tmp_path.glob("catalog/*.parquet"))
    flip(path, path.read_bytes().index(b"day0/0.jpg"))
    with pytest.raises(DamagedStore):
        store.catalog()
    verify(tmp_path, repair=True)
    assert store.catalog()["path"].to_pylist() == PATHS[4:] and len(store.arrays("vgg16")) == 12


def test_a_lost_catalog_and_a_damaged_table_are_noticed(store):
    shutil.rmtree(store.root / "catalog")
    (store.root / "tables").mkdir()
    (store.root / "tables/posts.parquet").write_bytes(b"junk")
    with pytest.raises(DamagedStore):
        store.catalog()
    assert len(verify(store.root, repair=True).problems) == 3
    (left,) = verify(store.root).problems
    assert "import --replace" in left and len(store.arrays("vgg16")) == 12


def test_verify_passes_over_a_shard_that_is_compacted_under_it(store, monkeypatch):
    def after_a_compact(path, rows, real=shards._read_with_h5py):
        compact.compact(store.root)
        return real(path, rows)

    monkeypatch.setattr(shards, "_read_with_h5py", after_a_compact)
    monkeypatch.setattr("stores.upkeep.verify.THREADS", 1)
    assert verify(store.root).problems == []


def test_verify_notices_a_shard_that_only_h5py_cannot_read(store):
    path = next(store.root.glob("vgg16/*.h5"))
    flip(path, path.read_bytes().index(b"checksums", hdf5.BLOCK))  # the dataset's name in HDF5's own metadata
    np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", PATHS), MAPS)
    assert verify(store.root, repair=True).problems == [f"{path}: h5py cannot read it"]
    assert verify(store.root).problems == [] and len(FeatureStore(store.root).arrays("vgg16")) == 12
