import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stores import (
    AmbiguousReference,
    FeatureStore,
    InputError,
)
from tests.builders import build_store
from tests.stores.builders import MAPS, PATHS


def test_rows_come_in_the_order_asked(store):
    order = [11, 0, 5, 5, 4]
    np.testing.assert_array_equal(store.features("vgg16", [PATHS[n] for n in order]), MAPS[order])
    assert [tags[0].label for tags in store.tags([PATHS[n] for n in order])] == [f"label {n}" for n in order]
    assert store.features("vgg16", []).shape == (0, 7, 7, 16) and store.tags([]) == []
    np.testing.assert_array_equal(store.features("vgg16", store.catalog()["path"][:12]), MAPS)
    np.testing.assert_array_equal(store.features("vgg16", iter(PATHS)), MAPS)
    assert pickle.loads(pickle.dumps(store)).root == store.root


def test_references(store):
    build_store(store.root, ["day0/0.jpg"], {"vgg16": MAPS[5:6]}, source="/feb")
    (one,) = store.hashes(["1.jpg"])
    assert store.hashes(["day1/1.jpg", "./day1//1.jpg", "crawl/day1/1.jpg", "/crawl/day1/1.jpg", one]) == [one] * 5
    assert store.resolve(["ay1/1.jpg", "/day1/1.jpg", "day0/1.jpg", ""]) == [None] * 4
    with pytest.raises(AmbiguousReference, match=r"(?s)/crawl/day0/0\.jpg.*/feb/day0/0\.jpg") as error:
        store.resolve(["1.jpg", "day0/0.jpg"])
    assert error.value.index == 1
    first, missing = store.resolve(["0.jpg", "1.jpg"], within="/feb")
    assert first.path == "/feb/day0/0.jpg" and missing is None


def test_reading_mistakes_name_their_cause(store, tmp_path):
    for call, message in [
        (lambda: store.features("vgg16", ["99.jpg"]), "not in the store"),
        (lambda: store.features("vgg16", "1.jpg"), "Give a list"),
        (lambda: store.features("inception", ["1.jpg"]), "--features inception"),
        (lambda: store.features("tags", ["1.jpg"]), "holds tags"),
        (lambda: store.catalog(["hash"]), "no column 'hash'"),
        (lambda: store.select("vgg16", ["1.jpg"]), "not content hashes"),
        (lambda: FeatureStore(tmp_path / "nowhere"), "no store at"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    (store.root / "store.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="Upgrade pool5"):
        FeatureStore(store.root)


def test_reading_by_hash_needs_no_catalog(store):
    hashes, tags = store.hashes(PATHS), store.tags(PATHS)
    shutil.rmtree(store.root / "catalog")
    np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", hashes), MAPS)
    assert FeatureStore(store.root).tags(hashes) == tags


def test_a_file_named_like_a_hash_yields_only_to_that_content(store):
    (taken,), free = store.hashes(["0.jpg"]), "0" * 32
    build_store(store.root, [taken, free], {"vgg16": MAPS[1:3]})
    for names, rows in [([taken], [0]), ([free], [2]), ([taken, f"crawl/{taken}", free], [0, 1, 2])]:
        np.testing.assert_array_equal(store.features("vgg16", names), MAPS[rows])


def test_threads_share_a_store_while_it_grows(store):
    def grow():
        for number in range(40):
            build_store(store.root, [f"new{number}"], {"vgg16": MAPS[:1]})
            store.features("vgg16", [f"new{number}"])

    hashes = store.hashes(PATHS)
    with ThreadPoolExecutor(1) as pool:
        growing = pool.submit(grow)
        while not growing.done():
            np.testing.assert_array_equal(store.select("vgg16", hashes).read(), MAPS)
    growing.result()
