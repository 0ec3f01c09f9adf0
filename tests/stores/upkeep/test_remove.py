import pytest

from stores import (
    FeatureStore,
    InputError,
    removals,
)
from stores.upkeep.remove import remove
from stores.upkeep.verify import verify
from tests.builders import build_store, keys_in
from tests.stores.builders import EMBEDDINGS, MAPS, overwrite


def test_remove_leaves_no_byte_of_the_image(store):
    with pytest.raises(InputError, match="Nothing was removed"):
        remove(["3.jpg", "typo.jpg"], store.root)
    assert len(remove(["3.jpg", "day1/3.jpg"], store.root).erased) == len(remove(["3.jpg"], store.root).blocked) == 1
    everything = b"".join(path.read_bytes() for path in store.root.rglob("*") if path.is_file())
    assert MAPS[2].tobytes() in everything
    assert MAPS[3].tobytes() not in everything and EMBEDDINGS[3].tobytes() not in everything
    with pytest.raises(InputError, match="removed on request"):
        store.tags(["3.jpg"])
    assert len(FeatureStore(store.root).feature_set("tags")) == 11 and verify(store.root).problems == []


@pytest.mark.parametrize(("source", "path"), [("/crawl/feb", "1.jpg"), ("/crawl", "feb/1.jpg")])
def test_remove_erases_what_any_source_saw_at_the_path(tmp_path, source, path):
    store = build_store(tmp_path, ["1.jpg", "2.jpg"], {"vgg16": MAPS[:2]}, source="/crawl/feb")
    overwrite(store, "/crawl/feb", "1.jpg", b"second")
    overwrite(store, source, path, b"third")
    assert len(remove(["feb/1.jpg"], tmp_path).erased) == 3
    assert keys_in(FeatureStore(tmp_path).arrays("vgg16")) == store.hashes(["2.jpg"])


def test_remove_by_hash_erases_that_content_alone(tmp_path):
    store = build_store(tmp_path, ["1.jpg"], {"vgg16": MAPS[:1]})
    (first,) = store.hashes(["1.jpg"])
    second, third = (overwrite(store, "/crawl", "1.jpg", data) for data in (b"second", b"third"))
    assert [len(remove([key], tmp_path).erased) for key in (third, first, first)] == [1, 1, 0]
    assert keys_in(FeatureStore(tmp_path).arrays("vgg16")) == [second]
    with pytest.raises(InputError, match="removed on request"):
        store.features("vgg16", [first])


def test_a_hash_is_unreadable_once_its_removal_reaches_the_catalog(store, monkeypatch):
    hashes = store.hashes(["3.jpg"])
    monkeypatch.setattr("stores.upkeep.erase.drop_rows", lambda *_: None)  # killed before the shards were rewritten
    remove(hashes, store.root)
    for read in store.features, store.select:
        with pytest.raises(InputError, match="removed on request"):
            read("vgg16", hashes)


def test_an_interrupted_remove_is_noticed_and_finished(store):
    removals.add(store.root, store.hashes(["3.jpg"]))
    assert "removed images" in verify(store.root, repair=True).problems[0]
    assert len(FeatureStore(store.root).arrays("vgg16")) == 11 and verify(store.root).problems == []
