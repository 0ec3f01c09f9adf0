"""What a run over loose files stores: a row for every file, and features for every distinct picture."""

import os
from collections import Counter

import h5py
import numpy as np
import pandas as pd
import pytest

from pipeline.execution import plan
from pipeline.execution.tasks.services import Services
from stores import AmbiguousReference, FeatureStore, InputError
from stores.upkeep.verify import verify
from tests.pipeline.helpers import outcomes
from tests.pipeline.pictures import assert_same, encode, jpeg, scene, write


def test_the_default_store_opens_in_h5py_and_pandas(extract, crawl, device):
    summary = extract(crawl, features=None, device=device)
    store = FeatureStore(summary.store)
    assert summary.features == ["vgg16", "resnet50", "tags"] and summary.computed == 6
    (shard,) = store.root.glob("vgg16/*.h5")
    with h5py.File(shard) as file:
        assert file["features"].shape == (6, 7, 7, 512) and file["features"].chunks
        np.testing.assert_array_equal(file["features"][:], store.features("vgg16", file["keys"][:].astype(str)))
    tags = pd.read_parquet(store.root / "catalog").merge(pd.read_parquet(store.root / "tags")).set_index("path")
    assert list(tags.loc["3.jpg", "labels"]) == [tag.label for tag in store.tags(["3.jpg"])[0]]
    assert len(tags.loc["3.jpg", "labels"]) == 10
    assert store.catalog(["source", "width", "height"]).to_pylist()[0] == {
        "source": str(crawl),
        "width": 160,
        "height": 120,
    }


def test_every_file_is_accounted_for_and_keeps_its_own_row(extract, tmp_path, device):
    names = [
        "UPPER.JPG",
        "no_extension",
        "x.jpg:large",
        "x?format=jpg",
        "猫 [1].jpg",
        "caf\u00e9.jpg",
        "cafe\u0301.jpg",
    ]
    names += [
        "a/0001.jpg",
        "b/0001.jpg",
        "album.jpg/in.jpg",
        "photo.txt",
        os.fsdecode(b"\xff.jpg"),
        "\\xff.jpg",
        "new\nline",
    ]
    files = {name: jpeg(number) for number, name in enumerate(names)} | {"png.jpg": encode(scene(50), "PNG")}
    junk = {"cut.jpg": jpeg(0)[:2000], "empty.jpg": b"", "404.jpg": b"<html>", "expired": b"URL expired"}
    side = {"._1.jpg": b"\0\5\x16\7", "__MACOSX/x": b"x", ".DS_Store": b"x", "Thumbs.db": b"x", "1.jpg.json": b"{}"}
    crawl = write(tmp_path / "crawl", files | junk | side)
    os.mkfifo(crawl / "pipe.jpg")
    summary = extract(crawl, device=device)
    assert (summary.seen, summary.stored, summary.set_aside, summary.ignored) == (25, 15, 4, 6)
    assert summary.reasons == {"not an image": 2, "truncated": 1, "empty": 1}
    store = FeatureStore(summary.store)
    assert Counter(store.catalog()["status"].to_pylist()) == {"stored": 15, "set_aside": 4, "ignored": 6}

    plain = write(tmp_path / "plain", {f"{number}.jpg": data for number, data in enumerate(reversed(files.values()))})
    alone = FeatureStore(extract(plain, store=tmp_path / "other", device=device).store)
    references = [name.replace("\\", "\\x5c") for name in files]
    expected = alone.features("resnet50", [f"{number}.jpg" for number in reversed(range(15))])
    assert_same(store.features("resnet50", references), expected)
    with pytest.raises(AmbiguousReference, match=r"a/0001\.jpg"):
        store.features("resnet50", ["0001.jpg"])
    with pytest.raises(InputError, match="set aside: truncated"):
        store.features("resnet50", ["cut.jpg"])


def test_links_loops_and_a_store_inside_the_crawl(extract, crawl, tmp_path):
    write(tmp_path / "elsewhere", {"far.jpg": jpeg(20)})
    write(crawl / "z", {"deep.jpg": jpeg(21)})
    links = {
        "loop": crawl,
        "up": tmp_path,
        "alias": crawl / "z",
        "out": tmp_path / "elsewhere",
        "same.jpg": crawl / "0.jpg",
    }
    for name, target in (links | {"dead.jpg": tmp_path / "nothing"}).items():
        (crawl / name).symlink_to(target)
    for computed in (8, 0):
        summary = extract([crawl, crawl / "z", crawl / "1.jpg"], store=crawl / "store")
        assert (summary.computed, summary.seen, summary.stored, summary.to_retry) == (computed, 13, 9, 1)
    found = outcomes(summary.store)
    assert found["out/far.jpg"] == found["z/deep.jpg"] == found["same.jpg"] == ("stored", "")
    assert found["loop"] == found["up"] == found["alias"] == ("ignored", "link to a folder")
    assert found["dead.jpg"] == ("set_aside", "could not be read")
    (crawl / "dead.jpg").unlink()
    assert "dead.jpg" not in outcomes(extract(crawl, store=crawl / "store").store)


def test_copies_are_computed_once_and_share_their_originals_fate(extract, tmp_path, monkeypatch):
    bad = encode(scene(0), "GIF")[:3000]  # passes the screen
    crawl = write(tmp_path / "crawl", {f"{n:02d}.jpg": bad if n % 10 == 0 else jpeg(n % 3) for n in range(40)})
    real = plan.Plan.tasks
    monkeypatch.setattr(plan.Plan, "tasks", lambda self, *_: real(self, 4))
    summary = extract(crawl)
    assert (summary.computed, summary.stored, summary.set_aside) == (3, 36, 4)
    assert len(FeatureStore(summary.store).arrays("resnet50")) == 3
    assert verify(summary.store).problems == []


def test_eight_bit_maps_are_half_the_size_and_within_half_a_step(extract, crawl, tmp_path, device):
    full = extract(crawl, device=device)
    half = extract(crawl, store=tmp_path / "half", dtype="uint8", device=device)
    assert half.store_bytes < 0.52 * full.store_bytes
    a, b = (FeatureStore(run.store).features("resnet50", ["1.jpg", "4.jpg"]).astype(float) for run in (full, half))
    assert np.abs(a - b).max() <= a.max() / 255
    extract(crawl, store=tmp_path / "half", features="vgg16", device=device)
    assert FeatureStore(half.store).recipes["vgg16"]["dtype"] == "uint8"


def test_features_that_are_not_finite_are_never_stored(extract, crawl, monkeypatch):
    real = Services.compute

    def overflow(self, *arguments):
        slot = real(self, *arguments)
        self._pooled.lane._lanes.slots[slot]["resnet50"][0][2, 0, 0, 5] = np.inf
        return slot

    monkeypatch.setattr(Services, "compute", overflow)
    store = FeatureStore(extract(crawl).store)
    assert outcomes(store.root)["2.jpg"] == ("set_aside", "features not finite")
    assert np.isfinite(store.features("resnet50", ["1.jpg", "3.jpg"])).all() and len(store.arrays("resnet50")) == 5


def test_files_that_change_or_vanish_after_the_listing(extract, crawl, monkeypatch):
    def meddle(*arguments):
        write(crawl, {"0.jpg": encode(scene(9, 300, 200))})
        (crawl / "1.jpg").unlink()

    with monkeypatch.context() as patch:
        patch.setattr("pipeline.execution.disk_space.check_space", meddle)
        summary = extract(crawl)
    assert outcomes(summary.store)["1.jpg"] == ("set_aside", "could not be read")
    assert FeatureStore(summary.store).catalog()["width"][0].as_py() == 300
    assert extract(crawl).unchanged == 5
