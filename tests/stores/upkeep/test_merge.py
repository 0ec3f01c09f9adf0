import errno
import os
import shutil

import numpy as np
import pytest

from pipeline.merge import merge
from pipeline.tags import tagging, vocabulary
from stores import Busy, DamagedStore, FeatureStore, InputError, catalog, manifest, runs
from stores.files import exclusive
from stores.tables import import_table, imported_table
from stores.upkeep import damaged_folder
from stores.upkeep.export import export
from stores.upkeep.remove import remove
from stores.upkeep.verify import verify
from tests.builders import build_store, keys_in, put_rows
from tests.pipeline.helpers import everything
from tests.stores.builders import overwrite
from tests.stores.test_format import FORMAT_1

MAPS = np.random.default_rng(0).random((8, 2, 2, 4)).astype(np.float16)


def store_of(root, numbers):
    return build_store(root, [f"{n}.jpg" for n in numbers], {"vgg16": MAPS[list(numbers)]}, shard_rows=2).root


@pytest.fixture
def ours(tmp_path):
    return store_of(tmp_path / "ours", range(3))


@pytest.fixture
def theirs(tmp_path):
    return store_of(tmp_path / "theirs", range(2, 8))


@pytest.mark.parametrize("can_link", [True, False])
def test_each_content_is_kept_once_and_the_other_store_is_left_alone(can_link, ours, theirs, monkeypatch):
    def no_link(*_):
        raise OSError(errno.EXDEV, "another disk")

    if not can_link:
        monkeypatch.setattr(os, "link", no_link)
    before = everything(theirs)
    result = merge(theirs, ours)
    assert (result.images, result.linked, result.copied) == ((5, 2, 1) if can_link else (5, 0, 3))
    assert merge(theirs, ours).images == 0 and everything(theirs) == before
    shutil.rmtree(theirs)
    store = FeatureStore(ours)
    np.testing.assert_array_equal(store.features("vgg16", [f"{n}.jpg" for n in range(8)]), MAPS)
    assert len(store.arrays("vgg16")) == len(store.catalog()) == 8 and verify(ours).problems == []


def test_both_sides_removals_hold(ours, theirs):
    gone = FeatureStore(ours).hashes(["0.jpg"]) + FeatureStore(theirs).hashes(["7.jpg"])
    remove(gone[:1], theirs)
    remove(gone[1:], ours)
    merge(theirs, ours)
    assert len(keys_in(FeatureStore(ours).arrays("vgg16"))) == 6 and verify(ours).problems == []
    for name in "0.jpg", "7.jpg":
        with pytest.raises(InputError, match="removed on request"):
            FeatureStore(ours).features("vgg16", [name])


@pytest.mark.parametrize("order", [1, -1])
def test_the_newer_version_of_a_file_counts(order, ours, theirs):
    (old,) = FeatureStore(ours).hashes(["2.jpg"])
    new = overwrite(FeatureStore(theirs), "/crawl", "2.jpg", b"new")
    other, into = [theirs, ours][::order]
    merge(other, into)
    assert FeatureStore(into).resolve(["2.jpg"])[0][::5] == (new, old)


def test_tables_and_tag_sets_come_along(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((4, 768))
    roots = [build_store(tmp_path / n, [f"{n}1", f"{n}2"], {"siglip": vectors[:2]}).root for n in "ab"]
    tagging.add_set(roots[1], "tags-mine", vocabulary.DEFAULT.read_bytes(), labels_hash="words")
    for root, name in zip(roots, "ab", strict=True):
        posts = [{"post_id": key, "author": name, "text": "hi", "image": f"{name}1"} for key in (name, "both")]
        import_table("posts", posts, root)
    merge(roots[1], roots[0])
    table = imported_table("posts", roots[0])
    assert dict(zip(table["post_id"], table["author"], strict=True)) == {"a": "a", "b": "b", "both": "b"}
    store = FeatureStore(roots[0])
    assert store.tags(["a1"], "tags-mine") == store.tags(["b1"], "tags-mine") and verify(store.root).problems == []


def test_a_format_1_store_is_merged_unchanged(tmp_path):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    merge(old, tmp_path / "new")
    assert FeatureStore(tmp_path / "new").tags(["cat.jpg"]) == FeatureStore(old).tags(["cat.jpg"])
    assert manifest.read(old)["format"] == 1 and verify(tmp_path / "new").problems == []


def test_an_absent_or_unfinished_shard_is_named(ours, theirs, tmp_path):
    for root, number, outcome in (ours, 0, runs.DONE), (theirs, 2, runs.UNFINISHED):
        runs.record(root, runs.Run(str(number), "extract", "", ["/crawl"], f"{number}/3", outcome=outcome))
    printed = str(merge([ours, theirs], tmp_path / "new"))
    assert f"{theirs} is unfinished" in printed and printed.endswith("have not been merged: 1")


def test_what_cannot_be_merged_changes_nothing(ours, theirs, tmp_path):
    before = everything(ours)
    eight_bit = build_store(tmp_path / "uint8", ["9.jpg"], {"vgg16": MAPS[:1]}, dtype="uint8").root
    for others, message in [([theirs, eight_bit], "dtype"), ([ours], "must not be among"), ([tmp_path], "no store")]:
        with pytest.raises(InputError, match=message):
            merge(others, ours)
    with exclusive(theirs / ".lock"), pytest.raises(Busy):
        merge(theirs, ours)
    next(theirs.glob("vgg16/*.h5")).unlink()
    with pytest.raises(DamagedStore, match="Nothing was merged"):
        merge(theirs, ours)
    assert everything(ours) == before


def test_a_part_that_was_mended_is_exported_after_the_next_merge(ours, tmp_path):
    for outcome, numbers in (runs.FAILED, [0, 1]), (runs.DONE, [2, 3]):
        part = store_of(tmp_path / "part", numbers)
        runs.record(part, runs.Run("built", "extract", "", ["/crawl"], outcome=outcome))
        merge(part, tmp_path / "new")
    assert export(tmp_path / "out", tmp_path / "new", run="last").rows == 4
    assert {run.outcome for run in runs.read(tmp_path / "new")} == {runs.DONE}


def test_a_removal_that_a_merge_brings_reaches_the_files_out_of_use(ours, theirs):
    put_rows(ours, catalog.with_values(FeatureStore(ours).catalog()[2:], True, caption="a secret"))
    for path in *ours.glob("catalog/*.parquet"), *ours.glob("vgg16/*.h5"):
        damaged_folder.keep_copy(ours, path)
    remove(["2.jpg"], theirs)
    merge(theirs, ours)
    assert not any(b"a secret" in data or MAPS[2].tobytes() in data for data in everything(ours).values())
