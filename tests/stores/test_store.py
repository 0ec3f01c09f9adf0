import errno
import fcntl
import json
import mmap
import os
import pickle
import random
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from stores import (
    AmbiguousReference,
    DamagedStore,
    FeatureStore,
    InputError,
    Pool5Error,
    manifest,
    parquet,
    removals,
    shards,
)
from stores.keys import KeyIndex, as_keys, content_hash
from stores.names import escape, unescape
from stores.shards import NonFinite, write_shard
from stores.upkeep import compact
from stores.upkeep.remove import remove
from stores.upkeep.status import describe, status
from stores.upkeep.verify import verify
from tests.builders import build_store, keys_in
from tests.stores.builders import overwrite

PATHS = [f"day{number % 2}/{number}.jpg" for number in range(12)]
MAPS = np.random.default_rng(0).random((12, 7, 7, 16)).astype(np.float16)
EMBEDDINGS = np.random.default_rng(1).standard_normal((12, 768)).astype(np.float16)


@pytest.fixture
def store(tmp_path):
    tags = [[f"label {number}", "thing"] for number in range(12)]
    return build_store(
        tmp_path / "store", PATHS, {"vgg16": MAPS, "siglip": EMBEDDINGS}, tags, ["cut.jpg"], shard_rows=4
    )


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def test_rows_come_in_the_order_asked(store):
    order = [11, 0, 5, 5, 4]
    np.testing.assert_array_equal(store.features("vgg16", [PATHS[n] for n in order]), MAPS[order])
    assert [tags[0].label for tags in store.tags([PATHS[n] for n in order])] == [f"label {n}" for n in order]
    assert store.features("vgg16", []).shape == (0, 7, 7, 16) and store.tags([]) == []
    np.testing.assert_array_equal(store.features("vgg16", store.catalog()["path"][:12]), MAPS)
    np.testing.assert_array_equal(store.features("vgg16", iter(PATHS)), MAPS)
    assert pickle.loads(pickle.dumps(store)).root == store.root


@pytest.mark.parametrize("seed", range(12))
def test_h5py_and_the_memory_map_agree_for_any_shape(seed, tmp_path):
    chance = np.random.default_rng(seed)
    shape = [(7, 7, 512), (768,), (7, 7, 3), (2048,)][seed % 4]
    values = chance.random((chance.choice([1, 2, 129, 600]), *shape)).astype(np.float16)
    paths = [str(number) for number in range(len(values))]
    store = build_store(tmp_path, paths, {"x": values}, shard_rows=1000, dtype=["float16", "uint8"][seed // 8])
    with h5py.File(next(tmp_path.glob("x/*.h5"))) as file:
        plain = (
            file["features"][:] * file["scales"][:][:, None, None, None] if "scales" in file else file["features"][:]
        )
        assert file["keys"][:].astype(str).tolist() == store.hashes(paths)
    np.testing.assert_array_equal(store.features("x", paths), plain.astype(np.float16))
    np.testing.assert_allclose(plain, values, atol=0.0025 * (seed // 8))


def test_few_bytes_of_features_beside_many_keys(tmp_path):
    paths, values = [str(number) for number in range(130)], np.arange(130 * 8, dtype=np.float16).reshape(130, 8)
    np.testing.assert_array_equal(build_store(tmp_path, paths, {"x": values}).features("x", paths), values)


def test_page_aligned_rows_take_the_direct_path_and_read_back(tmp_path):
    values = np.frombuffer(mmap.mmap(-1, MAPS.nbytes), np.float16).reshape(MAPS.shape)
    values[:] = MAPS
    np.testing.assert_array_equal(build_store(tmp_path, PATHS, {"x": values}).features("x", PATHS), MAPS)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan])
def test_non_finite_rows_are_refused(value, tmp_path):
    rows = np.array([[65504, -65504], [0, value]], np.float16)
    with pytest.raises(NonFinite) as error:
        write_shard(tmp_path, [content_hash(b"a"), content_hash(b"b")], rows)
    assert error.value.bad.tolist() == [False, True] and not list(tmp_path.iterdir())


def test_the_index_agrees_with_a_dict_even_when_keys_share_a_half():
    chance = random.Random(0)
    keys = list({f"{chance.randrange(20):016x}{chance.randrange(20):016x}" for _ in range(300)})
    places = {key: place for place, key in enumerate(keys[:150])}
    assert KeyIndex(as_keys(keys[:150])).find(keys).tolist() == [places.get(key, -1) for key in keys]
    assert KeyIndex(as_keys([])).find(keys[:1]).tolist() == [-1]


def test_any_name_survives_escaping():
    chance = random.Random(0)
    for _ in range(3000):
        name = os.fsdecode(b"".join(chance.choices([b"\\", b"x", b"5c", b"ff", b"\xff", b"\xc3", b"\xa9"], k=7)))
        assert unescape(escape(name).encode().decode()) == name


def test_references(store):
    build_store(store.root, ["day0/0.jpg"], {"vgg16": MAPS[5:6]}, source="/feb")
    (one,) = store.hashes(["1.jpg"])
    assert store.hashes(["day1/1.jpg", "./day1//1.jpg", "crawl/day1/1.jpg", "/crawl/day1/1.jpg", one]) == [one] * 5
    assert store.resolve(["ay1/1.jpg", "/day1/1.jpg", "day0/1.jpg", ""]) == [None] * 4
    with pytest.raises(AmbiguousReference, match=r"(?s)/crawl/day0/0\.jpg.*/feb/day0/0\.jpg") as error:
        store.resolve(["1.jpg", "day0/0.jpg"])
    assert error.value.index == 1
    first, missing = store.resolve(["0.jpg", "1.jpg"], within="/feb")
    assert first.path == "/feb/day0/0.jpg" and missing is None


def test_reading_mistakes_name_their_cause(store, tmp_path):
    for call, message in [
        (lambda: store.features("vgg16", ["99.jpg"]), "not in the store"),
        (lambda: store.features("vgg16", "1.jpg"), "Give a list"),
        (lambda: store.features("inception", ["1.jpg"]), "--features inception"),
        (lambda: store.features("tags", ["1.jpg"]), "holds tags"),
        (lambda: store.catalog(["hash"]), "no column 'hash'"),
        (lambda: store.select("vgg16", ["1.jpg"]), "not content hashes"),
        (lambda: FeatureStore(tmp_path / "nowhere"), "no store at"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    (store.root / "store.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="Upgrade pool5"):
        FeatureStore(store.root)


def test_many_shards_need_few_descriptors(tmp_path):
    paths = [str(number) for number in range(300)]
    values = np.arange(300, dtype=np.float16)[:, None]
    build_store(tmp_path, paths, {"x": values}, shard_rows=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, limits[1]))
    try:
        np.testing.assert_array_equal(FeatureStore(tmp_path).features("x", paths), values)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("harm", "kept"),
    [
        (lambda path: path.unlink(), 8),
        (lambda path: os.truncate(path, 0), 8),
        (lambda path: os.truncate(path, path.stat().st_size - 1), 11),
        (lambda path: flip(path, -1), 11),
        (lambda path: flip(path, path.read_bytes().index(h5py.File(path)["keys"][1])), 11),
        (lambda path: flip(path, 12), 12),
    ],
    ids=["missing", "empty", "short", "a value", "a key", "our header"],
)
def test_damage_is_an_error_on_read_and_repair_keeps_every_sound_row(harm, kept, store):
    harm(next(store.root.glob("vgg16/*.h5")))
    with pytest.raises(Pool5Error, match="verify"):
        FeatureStore(store.root).features("vgg16", PATHS)
    assert "vgg16" in verify(store.root).problems[0]
    assert verify(store.root, repair=True).problems and not verify(store.root).problems
    store = FeatureStore(store.root)
    sound = store.arrays("vgg16").has(store.hashes(PATHS))
    assert sound.sum() == kept
    np.testing.assert_array_equal(store.features("vgg16", np.array(PATHS)[sound]), MAPS[sound])


def test_no_flipped_bit_gives_wrong_values(store):
    chance = random.Random(0)
    tags = store.tags(PATHS)
    files = ["vgg16/*", "tags/*", "catalog/*.parquet", "catalog/*.gz", ".index/catalog/rows/*"]
    files += [f".index/{name}/*.{suffix}" for name in ("vgg16", "catalog") for suffix in ("keys", "gz")]
    for path in [max(store.root.glob(pattern)) for pattern in files]:
        whole = path.read_bytes()
        for at in [*chance.sample(range(min(200, len(whole))), 5), *chance.sample(range(len(whole)), 20)]:
            flip(path, at)
            try:
                reader = FeatureStore(store.root)
                np.testing.assert_array_equal(reader.features("vgg16", PATHS), MAPS)
                assert reader.tags(PATHS) == tags
            except Pool5Error:
                assert verify(store.root).problems
            path.write_bytes(whole)


def test_repair_keeps_the_readable_part_of_a_catalog(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP", 4)
    store = build_store(tmp_path, PATHS, {"vgg16": MAPS})
    shutil.rmtree(tmp_path / ".spare")
    path = max(tmp_path.glob("catalog/*.parquet"))
    flip(path, path.read_bytes().index(b"day0/0.jpg"))
    with pytest.raises(DamagedStore):
        store.catalog()
    verify(tmp_path, repair=True)
    assert store.catalog()["path"].to_pylist() == PATHS[4:] and len(store.arrays("vgg16")) == 12


def test_compact_merges_shards_under_readers(store, monkeypatch):
    write_shard(store.root / "vgg16", store.hashes(PATHS[2:7]), MAPS[2:7])  # as an interrupted compact leaves
    selection, tags = store.select("vgg16", store.hashes(PATHS)), store.tags(PATHS)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(compact.compact, store.root)
        while not running.done():
            np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", PATHS), MAPS)
    assert running.result() == compact.Compacted(10, 3)
    np.testing.assert_array_equal(selection.read(), MAPS)
    np.testing.assert_array_equal(store.features("vgg16", PATHS), MAPS)
    assert store.tags(PATHS) == tags and len(store.arrays("vgg16")) == 12
    assert compact.compact(store.root) == compact.Compacted(3, 3)


def test_compact_never_gives_a_damaged_row_a_new_checksum(store):
    flip(next(store.root.glob("vgg16/*.h5")), -1)
    with pytest.raises(DamagedStore):
        compact.compact(store.root)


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


def test_reading_by_hash_needs_no_catalog(store):
    hashes, tags = store.hashes(PATHS), store.tags(PATHS)
    shutil.rmtree(store.root / "catalog")
    np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", hashes), MAPS)
    assert FeatureStore(store.root).tags(hashes) == tags


def test_a_file_named_like_a_hash_yields_only_to_that_content(store):
    (taken,), free = store.hashes(["0.jpg"]), "0" * 32
    build_store(store.root, [taken, free], {"vgg16": MAPS[1:3]})
    for names, rows in [([taken], [0]), ([free], [2]), ([taken, f"crawl/{taken}", free], [0, 1, 2])]:
        np.testing.assert_array_equal(store.features("vgg16", names), MAPS[rows])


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


def test_status(store):
    state = status(store.root)
    assert [state[key] for key in ("seen", "stored", "set_aside", "ignored")] == [13, 12, 1, 0]
    assert {name: entry["images"] for name, entry in state["feature_sets"].items()} == dict.fromkeys(store.recipes, 12)
    assert "1  truncated" in describe(state)


def test_threads_share_a_store_while_it_grows(store):
    def grow():
        for number in range(40):
            build_store(store.root, [f"new{number}"], {"vgg16": MAPS[:1]})
            store.features("vgg16", [f"new{number}"])

    hashes = store.hashes(PATHS)
    with ThreadPoolExecutor(1) as pool:
        growing = pool.submit(grow)
        while not growing.done():
            np.testing.assert_array_equal(store.select("vgg16", hashes).read(), MAPS)
    growing.result()


def test_a_lost_catalog_and_a_damaged_table_are_noticed(store):
    shutil.rmtree(store.root / "catalog")
    (store.root / "tables").mkdir()
    (store.root / "tables/posts.parquet").write_bytes(b"junk")
    with pytest.raises(DamagedStore):
        store.catalog()
    assert len(verify(store.root, repair=True).problems) == 3
    (left,) = verify(store.root).problems
    assert "import --replace" in left and len(store.arrays("vgg16")) == 12


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_pickled_selection_holds_no_features_and_outlives_upkeep(tmp_path, dtype):
    store = build_store(tmp_path, PATHS, {"vgg16": MAPS}, shard_rows=4, dtype=dtype)
    selection = store.select("vgg16", store.hashes(PATHS[::-1]))
    expected, pickled = selection.read(), pickle.dumps(selection)
    assert len(pickled) < 1000 + 32 * len(PATHS)
    compact.compact(tmp_path)
    np.testing.assert_array_equal(pickle.loads(pickled).read(), expected)
    remove(["3.jpg"], tmp_path)
    expected[8] = 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pickle.loads(pickled))).read(), expected)
    next(tmp_path.glob("vgg16/*.h5")).unlink()
    with pytest.raises(Pool5Error, match="verify"):  # only a removed picture is ever zeros
        pickle.loads(pickled)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named(store, tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    for write, root in (manifest.create, tmp_path / "new"), (compact.compact, store.root):
        with pytest.raises(InputError, match=f"{root} has no locks.*Put --store on another disk"):
            write(root)
    assert verify(store.root).problems == []


def test_verify_passes_over_a_shard_that_is_compacted_under_it(store, monkeypatch):
    def after_a_compact(path, rows, real=shards._read_with_h5py):
        compact.compact(store.root)
        return real(path, rows)

    monkeypatch.setattr(shards, "_read_with_h5py", after_a_compact)
    monkeypatch.setattr("stores.upkeep.verify.THREADS", 1)
    assert verify(store.root).problems == []
