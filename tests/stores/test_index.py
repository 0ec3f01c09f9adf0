import errno
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest

from stores import FeatureStore, Pool5Error, files, parquet, selection, shards
from stores.catalog import parts
from stores.index import Index, NewFile, index, segments
from stores.keys import PACKED
from stores.references import ends_with
from stores.shards import ArrayShard
from stores.upkeep.compact import compact
from stores.upkeep.remove import remove
from stores.upkeep.status import status
from stores.upkeep.verify import verify
from tests.builders import build_store
from tests.stores.builders import overwrite

PATHS = [f"{number}.jpg" for number in range(40)]
ROWS = np.arange(40 * 4, dtype=np.float16).reshape(40, 2, 2, 1) + 1


@pytest.mark.parametrize("seed", range(6))
def test_the_index_agrees_with_a_list(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "BLOCK", 4)
    monkeypatch.setattr(segments, "BLOCK_BYTES", 4 * segments.ENTRY.itemsize)
    monkeypatch.setattr(segments, "BLOCKS_AT_ONCE", 3)
    monkeypatch.setattr(index, "MOST_UNSAVED", 60)
    chance = random.Random(seed)

    def keys(count):  # few, so that they repeat, and with the zeros that numpy's strings drop
        return [
            bytes(chance.choices([0, 1, 255], k=3)).ljust(16, chance.choice([b"\0", b"\xff"])) for _ in range(count)
        ]

    model, now = {}, Index.load(tmp_path)
    for step in range(30):
        new = {f"{step}-{n}": keys(chance.randrange(20)) for n in range(chance.randrange(3))}
        gone = chance.sample(sorted(model), min(len(model), chance.randrange(2)))
        added = [NewFile(name, 0, np.array(own, PACKED), np.arange(len(own))) for name, own in new.items()]
        now = now.without(gone).with_files(added, may_save=chance.random() < 0.5)
        model = {name: own for name, own in (model | new).items() if name not in gone}
        if chance.random() < 0.4:
            now.save(in_one_segment=chance.random() < 0.2)
            Index.check(tmp_path)
            now = Index.load(tmp_path)
        spans = [sorted(keys(2)) if chance.random() < 0.5 else keys(1) * 2 for _ in range(5)]
        hits = now.find(*(np.array(side, PACKED) for side in zip(*spans, strict=True)))
        expected = [
            (query, name, row)
            for query, (low, high) in enumerate(spans)
            for name, own in model.items()
            for row, key in enumerate(own)
            if low <= key <= high
        ]
        assert sorted(zip(hits.queries, map(now.files.name_of, hits.files), hits.rows, strict=True)) == sorted(expected)


@pytest.mark.parametrize("seed", range(3))
def test_any_trailing_part_finds_exactly_its_rows(seed, tmp_path):
    chance = random.Random(seed)
    paths = list({"/".join(chance.choices(["a", "é", "b c"], k=chance.randrange(1, 8))) for _ in range(200)})
    store = build_store(tmp_path, [], set_aside=paths, source="/a")
    references = [*paths, *(f"/{path}" for path in paths), *(f"/a/{path}" for path in paths), "c", "x/a"]
    for reference, matches in zip(references, store.matches(references), strict=True):
        expected = [full for path in paths if ends_with(full := f"/a/{path}", reference)]
        assert sorted(match.path for match in matches) == sorted(expected)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "ROWS", 4)
    return build_store(tmp_path / "store", PATHS, {"vgg16": ROWS}, shard_rows=4)


def test_a_lookup_and_a_change_touch_only_their_own_files(store, monkeypatch):
    before = set(store.root.glob("catalog/*.parquet"))
    opened = []
    for owner, name in (ArrayShard, "__init__"), (parquet, "_opened"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: opened.append(given[-1]) or real(*given))
    assert status(store.root)["seen"] == 40 and not opened
    np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", ["17.jpg"]), ROWS[17:18])
    assert [path.suffix for path in opened] == [".h5"]
    overwrite(store, "/crawl", "17.jpg", b"new")
    assert len(before - set(store.root.glob("catalog/*.parquet"))) == 1
    assert sorted(pandas.read_parquet(store.root / "catalog")["path"]) == sorted(PATHS)


@pytest.mark.parametrize("pattern", ["", "*/*.keys", "*/*.gz", "catalog/rows"])
def test_a_lost_index_costs_readers_only_time_and_a_writer_makes_it_again(pattern, store):
    for path in list((store.root / ".index").glob(pattern)) if pattern else [store.root / ".index"]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", PATHS), ROWS)
    compact(store.root)
    assert Index.load(store.root / ".index/vgg16").count == 40 and verify(store.root).problems == []


def test_a_damaged_index_is_an_error_until_it_is_repaired(store):
    (path,) = store.root.glob(".index/vgg16/*.keys")
    path.write_bytes(b"x" * 20 + path.read_bytes()[20:])
    with pytest.raises(Pool5Error, match="verify --repair"):
        FeatureStore(store.root).features("vgg16", PATHS)
    assert "index is damaged" in verify(store.root).problems[0] and verify(store.root, repair=True).problems
    np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", PATHS), ROWS)


def test_two_shards_that_swapped_names_give_no_wrong_row(store):
    one, other = sorted(store.root.glob("vgg16/*.h5"))[:2]
    data = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(data)
    for read in lambda: store.features("vgg16", PATHS), store.select("vgg16", store.hashes(PATHS)).read:
        with pytest.raises(Pool5Error, match="verify --repair"):
            read()
    assert verify(store.root, repair=True).problems
    np.testing.assert_array_equal(FeatureStore(store.root).features("vgg16", PATHS), ROWS)


def test_a_lost_list_of_parts_is_made_again(store):
    before = store.catalog()
    (store.root / "catalog" / parts.LIST).unlink()
    assert "list of parts" in verify(store.root).problems[0] and verify(store.root, repair=True).problems
    assert FeatureStore(store.root).catalog() == before and verify(store.root).problems == []


def test_full_folders_overflow_into_subfolders(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FOLDER_FILES", 3)
    monkeypatch.setattr(parts, "ROWS", 4)
    early = build_store(tmp_path, PATHS[:6], {"vgg16": ROWS[:6]}, shard_rows=2)
    build_store(tmp_path, PATHS[6:], {"vgg16": ROWS[6:]}, shard_rows=2)
    for top, suffix in ("vgg16", "h5"), ("catalog", "parquet"):
        assert max(len(list(folder.glob(f"*.{suffix}"))) for folder in (tmp_path / top).glob("**")) == 3
    np.testing.assert_array_equal(early.features("vgg16", PATHS), ROWS)
    assert len(pandas.read_parquet(tmp_path / "catalog")) == 40 and verify(tmp_path).problems == []
    remove(PATHS[:6], tmp_path)
    assert list(tmp_path.glob("vgg16/*.h5")) and verify(tmp_path).problems == []
    shutil.rmtree(tmp_path / "vgg16/0002")
    assert len(FeatureStore(tmp_path).arrays("vgg16")) == 28


def test_a_selection_spans_more_shards_than_can_be_mapped(store, monkeypatch):
    monkeypatch.setattr(selection, "MAX_MAPS", len(selection._open_maps) + 3)
    rows = store.select("vgg16", store.hashes(PATHS))
    assert Path("/proc/self/maps").read_text().count(str(store.root / "vgg16")) <= 3
    order = np.random.default_rng(0).integers(0, 40, 60)
    np.testing.assert_array_equal(rows.gather(order), ROWS[order])
    compact(store.root)
    np.testing.assert_array_equal(rows.gather(order), ROWS[order])


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_reader_on_another_host_survives_upkeep(dtype, tmp_path, monkeypatch):
    """There, a deleted file's maps kill the reader, and a name that it has cached gives ESTALE."""
    store = build_store(tmp_path, PATHS, {"vgg16": ROWS}, shard_rows=4, dtype=dtype)
    expected, old = store.features("vgg16", PATHS), set(tmp_path.glob("vgg16/*.h5"))
    for module in selection, shards:
        monkeypatch.setattr(module, "is_local", lambda folder: False)
    rows = store.select("vgg16", store.hashes(PATHS))
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    compact(tmp_path)

    def stale_open(path, *rest, real=os.open, **options):
        if path in old:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, *rest, **options)

    monkeypatch.setattr(os, "open", stale_open)
    np.testing.assert_array_equal(rows.read(), expected)
    np.testing.assert_array_equal(store.features("vgg16", PATHS), expected)
    remove(["3.jpg"], tmp_path)
    assert [row.any() for row in rows.gather([2, 3])] == [True, False]
