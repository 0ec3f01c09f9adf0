"""format1/ was written by release 0.1.0 and never changes. Every later release must open it, whole, and extend it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import pipeline
from stores import FeatureStore
from stores.upkeep.verify import verify
from tests.pipeline.pictures import jpeg, write

FORMAT_1 = Path(__file__).with_name("format1")


def test_a_format_1_store_opens_whole():
    store = FeatureStore(FORMAT_1)
    assert verify(FORMAT_1).problems == []
    assert store.catalog(["path", "status"]).sort_by("path").to_pydict() == {
        "path": ["cat.jpg", "empty.jpg", "notes.json"],
        "status": ["stored", "set_aside", "ignored"],
    }
    sums = {
        name: store.features(name, ["cat.jpg"]).sum(dtype=np.float64) for name in ("resnet18", "resnet34", "siglip")
    }
    assert sums == pytest.approx({"resnet18": 21387.1030805, "resnet34": 20919.7892456, "siglip": 2.4804464})
    assert "cat" in [tag.label.lower() for tag in store.tags(["cat.jpg"])[0][:3]]


def test_a_format_1_store_is_extended_with_its_own_recipes(tmp_path):
    root = shutil.copytree(FORMAT_1, tmp_path / "store")
    pipeline.extract(write(tmp_path / "crawl", {"new.jpg": jpeg(0)}), root, device="cpu", quiet=True)
    store = FeatureStore(root)
    assert store.recipes == FeatureStore(FORMAT_1).recipes
    assert [len(store.feature_set(name)) for name in store.recipes] == [2] * 4
