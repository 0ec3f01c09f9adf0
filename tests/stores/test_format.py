"""format1/ and format2/ never change. Every later release must open them, whole, and extend them."""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import pipeline
from pipeline.forget import forget
from pipeline.remove import remove
from stores import FeatureStore, catalog, parquet
from stores.catalog import format1
from stores.index import Index
from stores.tables import imported_table
from stores.upkeep.compact import compact
from stores.upkeep.export import export
from stores.upkeep.status import status
from stores.upkeep.verify import verify
from tests.pipeline.helpers import everything
from tests.pipeline.pictures import jpeg, write

FORMAT_1 = Path(__file__).with_name("format1")
FORMAT_2 = Path(__file__).with_name("format2")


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


def test_reading_a_format_1_store_writes_nothing(tmp_path):
    root = shutil.copytree(FORMAT_1, tmp_path / "store")
    before = everything(root)
    assert export(tmp_path / "all.parquet", root, run="last").rows == 1 and status(root)["format"] == 1
    assert forget(root, before="2999-01-01", dry_run=True).images == len(remove("cat.jpg", root, dry_run=True).erased)
    assert everything(root) == before


def test_the_first_writer_migrates_every_part_and_leaves_the_shards_alone(tmp_path):
    """A killed run of format 1 left a second part, in which a parent folder names a file that has changed."""
    root = shutil.copytree(FORMAT_1, tmp_path / "store")
    (row,) = FeatureStore(root).catalog(format1.COLUMNS).filter(pc.field("path") == "cat.jpg").to_pylist()
    parent, name = "/data", "crawl"
    old = parquet.read(first := next(root.glob("catalog/*")))
    parquet.write(first, catalog.with_values(old, True, source=f"{parent}/{name}"))
    emptied = {"source": parent, "path": f"{name}/cat.jpg", "status": "set_aside", "reason": "empty", "retry": False}
    parquet.write(root / "catalog/0000000006.parquet", pa.Table.from_pylist([emptied], old.schema))
    before, shards = FeatureStore(root).catalog(), {path: path.stat() for path in root.glob("*/*.h5")}
    compact(root)
    assert FeatureStore(root).catalog() == before and len(pandas.read_parquet(root / "catalog")) == 3
    assert FeatureStore(root).resolve(["cat.jpg"])[0].earlier == row["content_hash"]
    assert all(path.stat().st_mtime_ns == info.st_mtime_ns for path, info in shards.items())
    state = status(root)
    assert (state["format"], state["runs"][0]["id"][:8], verify(root).problems) == (2, "format-1", [])


def test_a_format_2_store_opens_whole_and_is_extended(tmp_path):
    root = shutil.copytree(FORMAT_2, tmp_path / "store")
    saved = everything(root / ".index/catalog")
    store = FeatureStore(root)
    assert verify(root).problems == [] and Index.load(root / ".index/resnet18").count == 1
    rows = store.catalog(["path", "status", "caption", "score"]).filter(pc.field("path") == "a/cat.jpg").to_pylist()
    assert rows == [{"path": "a/cat.jpg", "status": "stored", "caption": "A cat", "score": 0.5}]
    for reference in "a/cat.jpg", "https://example.org/cat", imported_table("posts", root).arrow["image_hash"][0]:
        assert store.features("resnet18", [reference]).sum(dtype=np.float64) == pytest.approx(21537.8804216)
    assert store.resolve(["gone.jpg"])[0].reason == catalog.REMOVED and everything(root / ".index/catalog") == saved
    pipeline.extract(write(tmp_path / "crawl", {"new.jpg": jpeg(0)}), root, device="cpu", quiet=True)
    assert [run["stored"] for run in status(root)["runs"]] == [1, 1]
