import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image
from skimage import data

import cli
from pipeline import extract
from pipeline.duplicates import duplicates, index
from pipeline.duplicates.whitening import THRESHOLD, whiten
from stores import DamagedStore, FeatureStore, InputError, Pool5Error, catalog, removals
from tests.builders import build_store, put_rows
from tests.pipeline.duplicates.builders import directions, store_of, turned


def path_clusters(store, **options):
    path_of = dict(zip(*store.catalog(["content_hash", "path"]).to_pydict().values(), strict=True))
    found = {}
    for row in duplicates(store.root, **options).to_pylist():
        found.setdefault(row["cluster"], []).append(path_of[row["content_hash"]])
    assert list(found) == list(range(len(found)))
    return list(found.values())


@pytest.fixture
def store(tmp_path):
    photos = directions(30)
    groups = {"photo": photos, "small": turned(photos[:2], 0.97), "crop": turned(photos[:1], 0.85, seed=2)}
    return store_of(tmp_path / "store", groups | {"alike": turned(photos[5:6], 0.7, seed=3)}, shard_rows=7)


def test_real_copies_are_joined_and_other_pictures_are_not(tmp_path):
    (crawl := tmp_path / "crawl").mkdir()
    cat, coffee = Image.fromarray(data.chelsea()), Image.fromarray(data.coffee())
    cat.save(crawl / "cat.png")
    cat.reduce(2).save(crawl / "cat-small.jpg", quality=60)
    cat.crop((20, 15, 430, 285)).save(crawl / "cat-crop.webp")
    coffee.save(crawl / "coffee.png")
    coffee.save(crawl / "coffee-rough.jpg", quality=30)
    Image.fromarray(data.rocket()).save(crawl / "rocket.jpg")
    extract(images=[crawl], store=tmp_path / "store", features="tags", device="cpu")
    assert list(map(sorted, path_clusters(FeatureStore(tmp_path / "store")))) == [
        ["cat-crop.webp", "cat-small.jpg", "cat.png"],
        ["coffee-rough.jpg", "coffee.png"],
    ]


def test_the_command_writes_the_clusters_largest_first(store, tmp_path):
    out = tmp_path / "new" / "d.parquet"
    result = CliRunner().invoke(cli.main, ["duplicates", "--store", str(store.root), "--out", str(out)])
    assert "5 images have a near-duplicate, in 2 clusters. The largest has 3" in result.output
    table = pq.read_table(out)
    assert table.schema == pa.schema({"content_hash": pa.string(), "cluster": pa.int64()})
    assert table["cluster"].to_pylist() == [0, 0, 0, 1, 1]
    assert set(table["content_hash"].to_pylist()[3:]) == set(store.hashes(["photo/1.jpg", "small/1.jpg"]))
    assert f"{THRESHOLD}]" in CliRunner().invoke(cli.main, ["duplicates", "--help"]).output


@pytest.mark.parametrize(("threshold", "sizes"), [(0.6, [3, 2, 2]), (0.9, [2, 2]), (1, [])])
def test_the_threshold_decides(store, threshold, sizes):
    assert list(map(len, path_clusters(store, threshold=threshold))) == sizes


def test_a_threshold_of_one_joins_equal_pixels(tmp_path):
    store = store_of(tmp_path / "store", {"a": directions(20), "b": directions(20)})
    assert list(map(len, path_clusters(store, threshold=1))) == [2] * 20


def test_look_alikes_do_not_chain(tmp_path):
    steps = [directions(1)]
    for seed in range(1, 40):
        steps.append(turned(steps[-1], 0.85, seed))
    found = path_clusters(store_of(tmp_path / "store", {"page": np.vstack(steps)}))
    assert sum(map(len, found)) == 40 and max(map(len, found)) <= 5


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_images_with_a_neighbour_are_listed(tmp_path, seed):
    chance = np.random.default_rng(seed)
    vectors = directions(5, seed)
    for step in range(150):
        source = vectors[chance.integers(len(vectors))][None]
        vectors = np.vstack([vectors, turned(source, chance.uniform(0.7, 1), seed=100 + step)])
    store = store_of(tmp_path / "store", {"x": vectors})
    paths = np.array([f"x/{number}.jpg" for number in range(len(vectors))])
    whitened = whiten(store.features("siglip", paths))
    close = (whitened @ whitened.T >= THRESHOLD) & ~np.eye(len(paths), dtype=bool)
    found = path_clusters(store)
    assert sorted(path for cluster in found for path in cluster) == sorted(paths[close.any(axis=1)])
    for cluster in found:
        inside = np.isin(paths, cluster)
        assert close[inside][:, inside].any(axis=1).all()


@pytest.mark.parametrize("most_exact", [10_000, 100])
def test_either_index_finds_copies_and_keeps_a_placeholder_whole(tmp_path, monkeypatch, most_exact):
    monkeypatch.setattr(index, "MOST_EXACT", most_exact)
    photos = directions(600)
    sizes = turned(directions(1, seed=5).repeat(8, axis=0), 0.95, seed=6)  # each repeats more often than is asked for
    groups = {"photo": photos, "copy": turned(photos[:50], 0.85), "gone": sizes.repeat(50, axis=0)}
    placeholder, *pairs = path_clusters(store_of(tmp_path / "store", groups))
    assert sorted(placeholder) == sorted(f"gone/{number}.jpg" for number in range(400))
    assert sorted(map(sorted, pairs)) == sorted([f"copy/{number}.jpg", f"photo/{number}.jpg"] for number in range(50))


def test_an_interrupted_remove_leaves_nothing_to_find(store):
    removals.add(store.root, store.hashes(["small/1.jpg"]))
    assert list(map(len, path_clusters(store))) == [3]


@pytest.mark.parametrize("harm", [lambda data: data[:100], lambda data: data[:-9000] + b"x" * 9000])
def test_a_damaged_shard_is_an_error(store, harm):
    for path in store.root.glob("siglip/*.h5"):
        path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(DamagedStore):
        duplicates(store.root)


def test_an_empty_set_gives_an_empty_table(tmp_path):
    build_store(tmp_path / "store", [], {"siglip": np.empty((0, 768))})
    duplicates(tmp_path / "store", tmp_path / "d.parquet")
    assert pq.read_table(tmp_path / "d.parquet").to_pydict() == {"content_hash": [], "cluster": []}


@pytest.mark.parametrize(
    ("out", "threshold", "message"),
    [
        ("d.csv", None, "Name a Parquet file"),
        ("store/catalog/0000000001.parquet", None, "inside the store"),
        ("file/d.parquet", None, "not a folder"),
        *(("d.parquet", threshold, "Give a cosine") for threshold in (0, 90, float("nan"))),
    ],
)
def test_bad_options_name_the_cause(store, tmp_path, out, threshold, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        duplicates(store.root, tmp_path / out, threshold)


def test_a_store_without_embeddings_says_how_to_add_them(tmp_path):
    build_store(tmp_path / "bare", ["a.jpg"], {"inception": np.ones((1, 8))})
    with pytest.raises(InputError, match="--features tags"):
        duplicates(tmp_path / "bare")


def test_lost_embeddings_are_an_error_and_not_a_shorter_list(store):
    next(store.root.glob("siglip/*.h5")).unlink()
    with pytest.raises(Pool5Error, match="verify --repair"):
        duplicates(store.root)


def test_a_file_is_no_duplicate_of_what_it_held_before(tmp_path):
    store = store_of(tmp_path / "store", {"a": directions(2), "small": turned(directions(2), 0.97)})
    rows = store.catalog().sort_by("path")
    put_rows(store.root, rows[:2], afresh=True)
    put_rows(store.root, catalog.with_column(rows[2:], "path", rows["path"][:2]))  # both were resized in place
    put_rows(store.root, catalog.with_values(rows[:1], True, path="kept.jpg"))
    assert list(map(sorted, path_clusters(store))) == [["a/0.jpg", "kept.jpg"]]
