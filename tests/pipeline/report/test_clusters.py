import pytest

from pipeline.report import clusters, report
from stores.shards import write_shard
from tests.builders import build_store
from tests.pipeline.duplicates.builders import directions, store_of, turned
from tests.pipeline.report.test_report import Page


@pytest.fixture
def store(tmp_path):
    photos = directions(300)
    groups = {"logo": turned(photos[1:2].repeat(39, axis=0), 0.95), "photo": photos}
    return store_of(tmp_path / "store", groups | {"gone": turned(photos[:1].repeat(59, axis=0), 0.95, seed=2)})


@pytest.mark.parametrize("sample", [1000, 80])
def test_the_largest_come_first_and_are_counted_in_the_whole_store(store, tmp_path, monkeypatch, sample):
    monkeypatch.setattr(clusters, "SAMPLE", sample)
    text = Page(report(store.root, tmp_path / "r.html")).text
    first, second = text.index("60 images in 60 files, 15.1% of"), text.index("40 images in 40 files")
    assert "gone/" in text[first:second] and "logo/" not in text[first:second]
    assert ("among 80 random images" in text) == (sample == 80)


def test_an_image_that_no_file_holds_is_counted_and_not_shown(tmp_path):
    store = store_of(tmp_path / "store", {"a": directions(1)})
    write_shard(store.root / "siglip", ["f" * 32], store.features("siglip", ["a/0.jpg"]))
    assert "2 images in 1 file," in Page(report(store.root, tmp_path / "r.html")).text


def test_a_store_without_embeddings_says_what_is_needed(tmp_path):
    build_store(tmp_path / "store", ["a.jpg"])
    assert "needs the tags feature set" in Page(report(tmp_path / "store", tmp_path / "r.html")).text
