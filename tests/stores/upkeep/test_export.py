from datetime import UTC, datetime

import fsspec
import numpy as np
import pandas
import pyarrow.parquet as pq
import pytest

from stores import InputError, Pool5Error, catalog, removals
from stores.catalog import parts, reader
from stores.upkeep import export as exporting
from stores.upkeep import export_target
from stores.upkeep.compact import compact
from stores.upkeep.export import export
from stores.upkeep.remove import remove
from tests.builders import build_store, put_rows
from tests.pipeline.inputs.test_remote import bucket  # noqa: F401

PATHS = [f"{number:02d}.jpg" for number in range(12)]
MAPS = np.random.default_rng(0).random((12, 2, 2, 8)).astype(np.float16)
VECTORS = np.random.default_rng(1).standard_normal((12, 768)).astype(np.float16)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "ROWS", 5)
    monkeypatch.setattr(reader, "ROWS_AT_ONCE", 5)
    monkeypatch.setattr(exporting, "GROUP_ROWS", 3)
    tags = [[path, "thing"] for path in PATHS]
    return build_store(tmp_path / "store", PATHS, {"vgg16": MAPS, "siglip": VECTORS}, tags, ["cut.jpg"], shard_rows=4)


def test_a_row_for_each_stored_file_with_a_null_for_a_set_that_it_lacks(store, tmp_path):
    build_store(store.root, ["late.jpg"], {"vgg16": MAPS[:1]})
    removals.add(store.root, store.hashes(PATHS[-1:]))  # as a killed `remove` leaves it
    result = export(tmp_path / "all.parquet", store.root)
    table = pq.read_table(tmp_path / "all.parquet")
    assert table.schema.names == [
        *["source", "path", "content_hash", "run", "key", "url", "caption"],
        "vgg16",
        "siglip",
        "tags",
    ]
    assert table["path"].to_pylist() == [*PATHS[:-1], "late.jpg"] and result.lacking == {"siglip": 1, "tags": 1}
    rows = table.to_pandas()[:-1]
    np.testing.assert_array_equal(np.stack(rows["siglip"]), VECTORS[:-1].astype(np.float32), strict=True)
    np.testing.assert_allclose(np.stack(rows["vgg16"]), MAPS[:-1].astype(np.float32).mean(axis=(1, 2)), rtol=1e-6)
    assert table["tags"].to_pylist() == [[tag._asdict() for tag in tags] for tags in store.tags(PATHS[:-1])] + [None]


def test_a_date_and_a_choice_of_sets(store, tmp_path):
    rows = store.catalog()
    put_rows(
        store.root, catalog.with_values(rows, np.arange(13) < 7, first_seen=datetime(2020, 1, 2, tzinfo=UTC)), True
    )
    for since, count in [("2020-01-02", 12), ("2020-01-02T02:00+01:00", 5), ("2099-01-01", 0)]:
        assert export(tmp_path / "some.parquet", store.root, "VGG16", since=since).rows == count
        assert pq.read_schema(tmp_path / "some.parquet").names[7:] == ["vgg16"]


@pytest.mark.parametrize("place", ["a folder", "s3"])
def test_exporting_again_replaces_only_its_own_files(place, store, tmp_path, monkeypatch, request):
    out = str(tmp_path / "out [1]")
    if place == "s3":
        request.getfixturevalue("bucket")
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        out = "s3://crawls/out [1]"
    system = fsspec.url_to_fs(out)[0]
    export(out, store.root, since="2001-01-01")
    with monkeypatch.context() as patch:
        patch.setattr(export_target, "FILE_BYTES", 10_000)
        assert len(export(out, store.root).files) > 2
    export(out + "/", store.root)
    names = sorted(system.ls(out, detail=False))
    assert [name.rpartition("/")[2] for name in names] == ["all-00000.parquet", "since-20010101T000000-00000.parquet"]
    assert pandas.read_parquet(system.open(names[0]))["path"].tolist() == PATHS

    next(store.root.glob("siglip/*.h5")).unlink()
    with pytest.raises(Pool5Error, match="verify"):
        export(f"{out}/lost.parquet", store.root)
    system.invalidate_cache()
    assert sorted(system.ls(out, detail=False)) == names


@pytest.mark.parametrize("removed", [[], PATHS[:1]])
def test_upkeep_under_an_export_changes_no_other_row(removed, store, tmp_path, monkeypatch):
    build_store(store.root, ["late.jpg"], {"vgg16": MAPS[:1]})
    real = exporting._vectors
    pending = [store.root]

    def vectors(*arguments):
        if pending:
            monkeypatch.setattr(parts, "ROWS", 100)
            remove(removed, pending.pop()) if removed else compact(pending.pop())
        return real(*arguments)

    monkeypatch.setattr(exporting, "_vectors", vectors)
    export(tmp_path / "all.parquet", store.root)
    rows = pandas.read_parquet(tmp_path / "all.parquet")
    assert sorted(rows["path"]) == [*PATHS[len(removed) :], "late.jpg"]
    np.testing.assert_array_equal(np.stack(rows.sort_values("path")["siglip"][:-1]), VECTORS[len(removed) :])


def test_mistakes_name_their_cause(store, tmp_path):
    for out, options, message in [
        ("a.csv", {}, "An export is Parquet"),
        ("store/catalog", {}, "inside the store"),
        ("out", {"features": "inception"}, "has no inception"),
        ("out", {"run": "yesterday"}, "no run 'yesterday'"),
        ("out", {"run": ""}, "no run ''"),
        ("out", {"since": "soon"}, "--since"),
    ]:
        with pytest.raises(InputError, match=message):
            export(tmp_path / out, store.root, **options)
    assert not (tmp_path / "out").exists()
