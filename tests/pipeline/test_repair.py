"""`verify --repair`: each kind of damage is found, and mended with no sound row lost."""

import json
import shutil

import numpy as np
import pytest

from pipeline.repair import check
from stores import DamagedStore, FeatureStore, InputError, manifest, removals
from stores.files import SPARES, exclusive
from stores.keys import content_hash
from stores.shards import write_shard
from stores.tables import import_table
from stores.upkeep.compact import compact
from stores.upkeep.remove import remove
from tests.builders import build_store
from tests.stores.builders import overwrite

PATHS = [f"{number}.jpg" for number in range(6)]
MAPS = np.random.default_rng(0).random((6, 2, 2, 16)).astype(np.float16)


@pytest.fixture
def root(tmp_path):
    store = build_store(tmp_path / "store", PATHS, {"vgg16": MAPS}, shard_rows=3)
    return store.root


@pytest.fixture(params=["with spares", "as 0.1.0 wrote it"])
def has_spares(request, root):
    if request.param != "with spares":
        shutil.rmtree(root / SPARES)
    return request.param == "with spares"


def assert_whole(root):
    assert "sound" in check(root)
    np.testing.assert_array_equal(FeatureStore(root).features("vgg16", PATHS), MAPS)


def find_and_repair(root, message):
    with pytest.raises(DamagedStore, match=message):
        check(root)
    assert "Repaired" in check(root, repair=True)


def set_aside(root):
    return [path.read_bytes() for path in (root / "damaged").rglob("*") if path.is_file()]


@pytest.mark.parametrize("mount_point", [False, True])
def test_rows_come_back_with_their_folder(root, tmp_path, mount_point):
    before = FeatureStore(root).catalog()
    (root / "vgg16").rename(tmp_path / "unmounted")
    if mount_point:
        (root / "vgg16").mkdir()
    assert "unmounted" in check(root, repair=True)
    (tmp_path / "unmounted").rename(root / "vgg16")
    np.testing.assert_array_equal(FeatureStore(root).features("vgg16", PATHS), MAPS)
    assert "features are back: 6" in check(root) and "Repaired" in check(root, repair=True)
    assert FeatureStore(root).catalog() == before


def test_a_dead_link_stops_the_repair(root, tmp_path):
    (root / "vgg16").rename(tmp_path / "unmounted")
    (root / "vgg16").symlink_to(tmp_path / "disk")
    with pytest.raises(DamagedStore, match="Mount its disk"):
        check(root, repair=True)
    (tmp_path / "unmounted").rename(tmp_path / "disk")
    assert_whole(root)


@pytest.mark.parametrize("cut", [1, 4, 8])
def test_a_catalog_with_its_end_cut_off_loses_no_row(root, has_spares, cut):
    (path,) = root.glob("catalog/*.parquet")
    path.write_bytes(short := path.read_bytes()[:-cut])
    find_and_repair(root, path.name)
    assert_whole(root)
    assert set_aside(root) == [short]


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(path.read_bytes()[1:99]), lambda path: path.unlink()])
def test_a_ruined_catalog_comes_back_from_its_spare(root, harm):
    harm(*root.glob("catalog/*.parquet"))
    find_and_repair(root, "spare copy is whole")
    assert_whole(root)


def test_a_renamed_catalog_comes_back(root, has_spares):
    next(root.glob("catalog/*.parquet")).rename(root / "catalog/mine.parquet")
    find_and_repair(root, "missing")
    assert_whole(root)


def test_damaged_shards_are_kept_even_when_they_share_a_name(root):
    remove(["f" * 32], root)
    path = min(root.glob("vgg16/*"))
    versions = [b"x" + path.read_bytes()[1:], b"junk"]
    for data in versions:
        path.write_bytes(data)
        find_and_repair(root, path.name)
    assert sorted(set_aside(root)) == sorted(versions)


@pytest.mark.parametrize("name", ["backup.parquet", "99.parquet", "0000000003 (1).parquet", "old/0000000003.parquet"])
def test_a_stray_catalog_file_is_never_read(root, name):
    old = next(root.glob("catalog/*.parquet")).read_bytes()
    new = overwrite(FeatureStore(root), "/crawl", "1.jpg", b"new")
    (root / "catalog" / name).parent.mkdir(exist_ok=True)
    (root / "catalog" / name).write_bytes(old)
    compact(root)
    assert FeatureStore(root).hashes(["1.jpg"]) == [new]
    find_and_repair(root, "no part of the catalog")
    assert FeatureStore(root).hashes(["1.jpg"]) == [new] and set_aside(root) == [old]


@pytest.mark.parametrize("text", [None, "", "oops\n"])
def test_a_lost_list_of_removals_is_restored(root, has_spares, text):
    remove(["1.jpg", "f" * 32], root)
    expected = removals.read(root) - {"f" * 32 * (not has_spares)}  # only the list knows of a hash never seen
    path, spare = removals.copies(root)
    path.unlink() if text is None else path.write_text(text)
    if not has_spares:
        spare.unlink()
    find_and_repair(root, r"removed\.txt")
    assert set(path.read_text().split()) == expected


def test_a_writer_restores_the_list_before_it_reads_the_crawl(extract, crawl):
    root = FeatureStore(extract(crawl).store).root
    remove(["1.jpg"], root)
    for path in removals.copies(root):
        path.unlink()
    shutil.copy(crawl / "1.jpg", crawl / "repost.jpg")
    assert extract(crawl).computed == 0


@pytest.mark.parametrize("wrong", [{"shape": [2, 2, 8]}, {"shape": [4, 16]}, {"dtype": "uint8"}])
def test_a_wrong_shape_in_the_recipe_is_corrected(root, has_spares, wrong):
    fields = manifest.read(root)
    fields["feature_sets"]["vgg16"]["recipe"] |= wrong
    (root / "store.json").write_text(json.dumps(fields))
    find_and_repair(root, f"vgg16 has {next(iter(wrong))} = ")
    assert_whole(root)


def test_a_shard_of_another_shape_is_set_aside(root):
    foreign = write_shard(root / "vgg16", [content_hash(b"other")], np.ones((1, 8), np.float16)).read_bytes()
    find_and_repair(root, "not of the shape")
    assert_whole(root)
    assert set_aside(root) == [foreign]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (None, None),
        ("}", ""),
        ('"format": 2', '"format": "2"'),
        ("feature_sets", "features"),
        ("recipe", "recipes"),
        ("array", "aray"),
        ("shape", "shap"),
        ("16\n", '"16"\n'),
        ("vgg16", "vgg61"),
    ],
)
def test_a_missing_or_mistyped_manifest(root, has_spares, old, new):
    path = root / "store.json"
    path.unlink() if old is None else path.write_text(path.read_text().replace(old, new))
    if old is None:
        with pytest.raises(DamagedStore, match="is missing"):
            manifest.create(root)
    with pytest.raises(DamagedStore, match="verify --repair" if has_spares else "[Cc]orrect"):
        remove(["1.jpg"], root)
    if has_spares:
        find_and_repair(root, r"store\.json")
        assert_whole(root)
    else:
        with pytest.raises(DamagedStore, match=r"store\.json") as error:
            check(root, repair=True)
        assert "--repair" not in str(error.value) and not (root / SPARES).exists()


def test_a_folder_that_is_no_store_is_left_alone(tmp_path):
    with pytest.raises(InputError, match="no store at"):
        check(tmp_path, repair=True)
    assert not list(tmp_path.iterdir())


def test_features_that_no_row_names_are_reported_and_kept(root):
    write_shard(root / "vgg16", [key := content_hash(b"unnamed")], MAPS[:1])
    find_and_repair(root, f"no row names 1 images.*{key}")
    assert "no catalog row names: 1" in check(root) and "sound" not in check(root)
    np.testing.assert_array_equal(FeatureStore(root).features("vgg16", [key]), MAPS[:1])


def test_an_interrupted_run_is_reported_and_is_no_damage(root):
    with pytest.raises(KeyboardInterrupt), manifest.writing(root):
        (root / manifest.RUN_FOLDER).mkdir()
        write_shard(root / "vgg16", [content_hash(b"unnamed")], MAPS[:1])
        raise KeyboardInterrupt
    compact(root)
    assert "no catalog row names: 1" in check(root) and "sound" not in check(root)
    remove([content_hash(b"unnamed")], root)
    compact(root)
    write_shard(root / "vgg16", [content_hash(b"another")], MAPS[:1])
    find_and_repair(root, "no row names 1 images")  # that run no longer explains anything


@pytest.mark.parametrize(
    "write", [compact, lambda root: import_table("posts", [{"post_id": "1", "author": "a", "text": "hi"}], root)]
)
def test_a_killed_import_leaves_nothing_for_long(root, write):
    (root / "tables").mkdir()
    (leftover := root / "tables/.0123.tmp").touch()
    with exclusive(root / "tables/.lock"):  # as a running import holds it
        compact(root)
    assert leftover.exists()
    write(root)
    assert not leftover.exists()
