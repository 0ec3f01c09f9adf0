"""The metadata that sidecars and table columns give to a picture."""

import json

import pytest

from pipeline.execution import members, split
from pipeline.inputs import metadata, read
from pipeline.items import to_table
from pipeline.remove import remove
from stores import AmbiguousReference, FeatureStore, InputError
from stores.tables import import_table, imported_table
from tests.pipeline.inputs.containers import found_files, parquet, plain_tar
from tests.pipeline.nights import LAYOUTS, Download, write_night
from tests.pipeline.pictures import jpeg, write

NIGHT = [Download(f"http://x.org/{n}", f"secret number {n}", picture) for n, picture in enumerate([0, 1, None, 1])]


def described(folder, files, fields=()):
    listed = [file._replace(fields=fields) for file in found_files(write(folder, files))]
    rows = metadata.attach(members.settle(to_table(list(read.read(listed))))).to_pylist()
    found = {row["path"]: (row["key"], row["url"], row["caption"], json.loads(row["metadata"] or "{}")) for row in rows}
    return {path: values for path, values in found.items() if any(values)}


def captions(store):
    rows = FeatureStore(store).catalog().to_pylist()
    return {row["path"]: row["caption"] for row in rows if row["status"] == "stored"}


def test_sidecars_as_crawlers_write_them(tmp_path):
    files = {
        "a.jpg": jpeg(0),
        "a.JSON": '\ufeff{"URL": " http://a ", "key": 7, "caption": "half \\ud83d", "Score": NaN}'.encode(),
        "a.txt": b"the JSON counts first",
        "a.b.png": jpeg(1),  # not a.json's
        "b.jpg": jpeg(2),
        "b.jpg.json": b'{"caption": ["one", "two"], "score": 3}',
        "c.jpg": jpeg(3),
        "c.json": b'{"caption": "cut',
        "c.txt": "café\r\n".encode(),
        "d.txt": "garbled".encode("utf-16"),
        "d.jpg": jpeg(4),
        "d.json": b"[" * 100_000,
        "other/a.jpg": jpeg(5),
    }
    assert described(tmp_path, files, ("score",)) == {
        "a.jpg": ("7", "http://a", "half ?", {}),
        "b.jpg": ("b", None, '["one", "two"]', {"score": 3}),
        "c.jpg": ("c", None, "café", {}),
    }


def test_a_webdataset_sample_may_have_several_pictures_and_sidecars(tmp_path):
    sample = {
        "1.cls": b"12\n",
        "1.left.jpg": jpeg(0),
        "1.right.jpg": jpeg(1),
        "1.json": b'{"by": "ann"}',
        "2.jpg": jpeg(2),
    }
    expected = ("1", None, None, {"by": "ann", "cls": 12})
    found = described(tmp_path, {"a.tar": plain_tar(sample)}, ("cls", "by"))
    assert found == {"a.tar/1.left.jpg": expected, "a.tar/1.right.jpg": expected}


def test_a_tables_columns(tmp_path):
    table = parquet(image=[jpeg(0), None], URL=["http://a", "http://b"], Caption=["a", "b"], size=[[1, 2], None])
    assert described(tmp_path, {"a.parquet": table}, ("size",)) == {
        "a.parquet/0": (None, "http://a", "a", {"size": [1, 2]}),
        "a.parquet/1": (None, "http://b", None, {}),
    }


def test_a_tar_that_is_cut_into_parts_keeps_its_captions(extract, tmp_path, monkeypatch):
    monkeypatch.setattr(split, "ARCHIVED_IMAGE_BYTES", 1)
    monkeypatch.setattr(split, "PARTS_A_SLOT", 100)
    files = {f"{n}.{suffix}": data for n in range(5) for suffix, data in [("jpg", jpeg(n)), ("txt", b"%d" % n)]}
    store = extract(write(tmp_path / "crawl", {"a.tar": plain_tar(files)})).store
    assert captions(store) == {f"a.tar/{n}.jpg": str(n) for n in range(5)}


def test_a_sidecar_that_comes_or_changes_later(extract, crawl):
    first = extract(crawl)
    for caption in "one", "two":
        summary = extract(write(crawl, {"1.txt": caption.encode()}))
        assert (summary.computed, summary.unchanged, captions(first.store)["1.jpg"]) == (0, 5, caption)
    assert extract(write(crawl, {"1.jpg": jpeg(9)})).computed == 1 and captions(first.store)["1.jpg"] == "two"
    extract(f"{crawl}/*.jpg", features="vgg16")
    assert captions(first.store)["1.jpg"] == "two" and extract(crawl).unchanged == 7


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_field_is_added_without_computing_and_is_remembered(layout, extract, tmp_path):
    first = extract(write_night(tmp_path / "one", layout, NIGHT))
    assert extract(tmp_path / "one", metadata="Width, similarity").computed == 0
    extract(write_night(tmp_path / "two", layout, NIGHT[:1]))
    rows = [row for row in FeatureStore(first.store).catalog().to_pylist() if row["status"] == "stored"]
    assert [(row["crawl_width"], row["similarity"]) for row in rows] == [(256, 0.15)] * 4
    assert [row["run"] for row in rows].count(first.run) == 3
    again = extract(tmp_path / "one")
    assert again.unchanged == again.seen


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_url_is_a_reference_and_removing_it_erases_the_caption(layout, extract, tmp_path):
    root = FeatureStore(extract(write_night(tmp_path / "one", layout, NIGHT), metadata="similarity").store).root
    extract(write_night(tmp_path / "two", layout, [NIGHT[2]._replace(picture=2), NIGHT[0]._replace(picture=3)]))
    store = FeatureStore(root)
    with pytest.raises(AmbiguousReference):
        store.hashes(["http://x.org/0"])
    with pytest.raises(InputError, match="download failed"):
        FeatureStore(extract(tmp_path / "one", store=tmp_path / "first").store).hashes(["http://x.org/2"])
    urls = ["http://x.org/1", "http://x.org/2"]
    import_table("posts", [{"post_id": url, "author": "a", "text": "hi", "image": url} for url in urls], root)
    assert imported_table("posts", root).arrow["image_hash"].to_pylist() == store.hashes(urls)

    assert len(remove("http://x.org/1", root).erased[0].paths) == 2
    extract(write_night(tmp_path / "three", layout, NIGHT))
    kept = [(row["caption"], row["similarity"]) for row in store.catalog().to_pylist() if row["reason"]]
    assert set(kept) == {(None, None)}
    everything = b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())
    assert b"secret number 0" in everything and b"number 1" not in everything and b"number 3" not in everything


def test_a_url_outlasts_its_sidecar_and_a_bad_sidecar_is_counted(extract, crawl):
    extract(write(crawl, {"1.json": b'{"url": "http://a"}', "1.txt": b"one"}))
    summary = extract(write(crawl, {"1.json": b'{"url": "htt'}))
    assert summary.bad_sidecars == 1 and len(remove("http://a", summary.store).erased) == 1


def test_removing_a_url_spares_what_its_path_held_before(extract, tmp_path):
    for night in NIGHT[:1], NIGHT[1:2]:
        root = extract(write_night(tmp_path / "today", "files", night)).store
    assert len(remove("http://x.org/1", root).erased) == 1 and len(FeatureStore(root).arrays("resnet50")) == 1
