import numpy as np
import pytest

from pipeline.search import Hit, nearest, search
from stores import DamagedStore, InputError, catalog, removals
from stores.shards import write_shard
from stores.upkeep.compact import compact
from stores.upkeep.remove import remove
from tests.builders import build_store, put_rows
from tests.pipeline.tags.test_vocabulary import unit

PATHS = [f"{number}.jpg" for number in range(700)]
VECTORS = unit(np.random.default_rng(0).standard_normal((700, 768)) ** 3).astype(np.float16)  # some are subnormal


@pytest.fixture
def store(tmp_path):
    return build_store(tmp_path / "store", PATHS, {"siglip": VECTORS}, shard_rows=300)


def names(hits):
    return [hit.path.removeprefix("/crawl/") for hit in hits]


@pytest.mark.parametrize("top", [1, 10, 5000])
def test_hits_are_those_of_plain_arithmetic(store, top):
    query = unit(np.random.default_rng(top).standard_normal(768))
    exact = VECTORS.astype(np.float64) @ query
    hits = nearest(store, query * 3, top)
    found = exact[[PATHS.index(name) for name in names(hits)]]
    np.testing.assert_allclose(found, np.sort(exact)[::-1][:top], atol=1e-6)
    np.testing.assert_allclose([hit.score for hit in hits], found, atol=1e-4)


def test_like_takes_a_reference_or_a_hash(store):
    hits = search(store.root, like="crawl/5.jpg")
    assert (hits[0].path, hits[0].score, len(hits)) == ("/crawl/5.jpg", pytest.approx(1, abs=1e-3), 10)
    assert search(store.root, like=hits[0].content_hash) == hits


def test_copies_and_repeated_rows_are_one_hit(store):
    row = store.catalog().slice(5, 1)
    put_rows(store.root, catalog.with_values(row, np.array([True]), path="repost.jpg"))
    write_shard(store.root / "siglip", row["content_hash"], VECTORS[5:6])
    hits = search(store.root, like="5.jpg")
    assert [hit.files for hit in hits] == [2] + [1] * 9
    assert len({hit.content_hash for hit in hits}) == 10


def test_removed_images_are_never_hits(store):
    before = nearest(store, VECTORS[5], 10)
    remove(["5.jpg"], store.root)
    removals.add(store.root, [before[1].content_hash])  # as if that `remove` was killed at once
    assert search(store.root, like=before[2].path, top=700)[0].path == before[2].path
    assert nearest(store, VECTORS[5], 8) == before[2:]


def test_survives_a_compaction(store):
    before = nearest(store, VECTORS[5], 10)
    compact(store.root)
    assert nearest(store, VECTORS[5], 10) == before


def test_a_cut_shard_is_an_error_not_a_shorter_list(store):
    shard = next((store.root / "siglip").iterdir())
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(DamagedStore):
        nearest(store, VECTORS[5], 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a text or an image"),
        ({"text": "dog", "like": "1.jpg"}, "either a text or an image"),
        ({"text": " ?! "}, "no words"),
        ({"text": "dog", "top": 0}, "at least 1"),
        ({"like": "nowhere.jpg"}, "neither a file nor"),
        ({"like": __file__}, "not an image"),
        ({"text": "dog"}, "made with weights"),
    ],
)
def test_bad_queries(store, options, message):
    with pytest.raises(InputError, match=message):
        search(store.root, **options)


def test_a_store_without_embeddings_says_how_to_add_them(tmp_path):
    build_store(tmp_path, ["a.jpg"], {"inception": np.ones((1, 8))})
    with pytest.raises(InputError, match="--features tags"):
        search(tmp_path, "dog")


def test_a_name_cannot_steer_the_terminal():
    assert Hit(0.5, "/é\x1b[2J\n.jpg", "0" * 32, 1200).describe() == r" 0.500  /é\x1b[2J\n.jpg  (1,200 files)"
