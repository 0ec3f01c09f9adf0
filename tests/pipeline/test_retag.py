from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.networks.siglip_text import TextTower
from pipeline.repair import check
from pipeline.retag import retag
from stores import FeatureStore, InputError, Pool5Error, manifest
from stores.upkeep.compact import compact
from stores.upkeep.remove import remove
from stores.upkeep.verify import verify
from tests.builders import build_store

WORDS = ["cat", "dog", "fox"]
PATHS = [f"{word}.jpg" for word in WORDS]
AXES = np.eye(3, 768, dtype=np.float32)


@pytest.fixture(autouse=True)
def encoded(monkeypatch):
    """A text tower that gives each animal its own axis. Returns the texts that it was asked for."""
    asked = []

    def embed(texts):
        asked.extend(texts)
        return np.array([AXES[next(n for n, word in enumerate(WORDS) if word in text)] for text in texts])

    monkeypatch.setattr(TextTower, "for_store", lambda store, weights: SimpleNamespace(embed=embed))
    return asked


@pytest.fixture
def root(tmp_path):
    return build_store(tmp_path / "store", PATHS, {"siglip": AXES}, shard_rows=2).root


@pytest.fixture
def pets(tmp_path):
    (tmp_path / "My Pets.txt").write_text("fox\ndog\ncat\n")
    return tmp_path / "My Pets.txt"


def first_tags(root, paths=PATHS, name="tags-my-pets"):
    return [tags[0].label for tags in FeatureStore(root).tags(paths, name)]


def test_adds_a_set_and_keeps_the_default_tags(root, pets):
    done = retag(root, pets)
    assert (done.name, done.labels, done.images, done.replaced) == ("tags-my-pets", 3, 3, False)
    assert first_tags(root) == WORDS
    assert first_tags(root, name="tags") == ["Thing"] * 3
    assert verify(root).problems == []


def test_a_file_called_tags_cannot_replace_the_default(root, pets):
    assert retag(root, pets.rename(pets.with_name("tags.txt"))).name == "tags-tags"
    assert first_tags(root, name="tags") == ["Thing"] * 3


def test_a_file_called_default_is_a_list_of_labels(root, pets, monkeypatch):
    monkeypatch.chdir(pets.rename(pets.with_name("default")).parent)
    assert retag(root, "default").name == "tags-default"
    assert first_tags(root, name="tags") == ["Thing"] * 3


def test_a_rerun_tags_only_new_images_and_encodes_nothing(root, pets, encoded):
    retag(root, pets)
    encoded.clear()
    build_store(root, ["new.jpg"], {"siglip": AXES[1:2]})
    assert [retag(root, pets).images for _ in range(2)] == [1, 0]
    assert first_tags(root, ["new.jpg"]) == ["dog"]
    assert encoded == []


def test_an_edited_file_replaces_its_set(root, pets):
    retag(root, pets)
    pets.write_text("a cat\na dog\n")
    assert retag(root, pets).replaced
    assert {tag.label for tags in FeatureStore(root).tags(PATHS, "tags-my-pets") for tag in tags} == {"a cat", "a dog"}
    assert verify(root).problems == []


def test_a_bad_edit_leaves_the_set_alone(root, pets):
    retag(root, pets)
    pets.write_text("")
    with pytest.raises(InputError):
        retag(root, pets)
    assert first_tags(root) == WORDS


@pytest.mark.parametrize("step", ["pipeline.tags.tagging.atomic_path", "pipeline.tags.tagging.write"])
def test_a_rerun_mends_an_interrupted_replacement(root, pets, monkeypatch, step):
    retag(root, pets)
    pets.write_text("a cat\na dog\na fox\n")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(step, lambda *_: 1 / 0)
        retag(root, pets)
    assert "tags-my-pets" in verify(root).problems[0]
    retag(root, pets)
    assert first_tags(root) == ["a cat", "a dog", "a fox"]
    assert verify(root).problems == []


def test_a_damaged_vocabulary_is_made_again(root, pets):
    retag(root, pets)
    manifest.vocabulary_path(root, "tags-my-pets").write_bytes(b"junk")
    assert verify(root).problems
    assert retag(root, pets).images == 3
    assert verify(root).problems == []


def test_remove_compact_and_verify_cover_the_set(root, pets):
    retag(root, pets)
    build_store(root, ["new.jpg"], {"siglip": AXES[1:2]})
    retag(root, pets)
    remove(["cat.jpg"], root)
    compact(root)
    ((shard, _),) = FeatureStore(root).feature_set("tags-my-pets").distinct()
    assert len(shard.keys) == 3
    assert first_tags(root, ["fox.jpg", "new.jpg"]) == ["fox", "dog"]
    shard.path.unlink()
    assert "tags-my-pets" in verify(root).problems[0]


def test_a_store_without_embeddings_says_how_to_add_them(tmp_path, pets):
    build_store(tmp_path / "bare", ["a.jpg"], {"inception": np.ones((1, 8))})
    with pytest.raises(InputError, match="--features tags"):
        retag(tmp_path / "bare", pets)


def test_a_lost_vocabulary_of_ones_own_names_the_command_that_makes_it(root, pets):
    retag(root, pets)
    manifest.vocabulary_path(root, "tags-my-pets").unlink()
    next(root.glob("tags-my-pets/*.parquet")).unlink()
    with pytest.raises(Pool5Error, match="pool5 tag --vocabulary"):
        check(root, repair=True)


def test_tags_stay_while_their_embeddings_are_away(root):
    next(root.glob("siglip/*.h5")).unlink()
    with pytest.raises(Pool5Error, match="verify --repair"):
        retag(root)
    assert first_tags(root, name="tags") == ["Thing"] * 3
    check(root, repair=True)
    assert retag(root).replaced


def test_a_set_on_another_disk_is_replaced_there_and_only_while_it_is_mounted(root, pets, tmp_path):
    retag(root, pets)
    folder, disk = root / "tags-my-pets", tmp_path / "disk"
    folder.rename(tmp_path / "unmounted")
    folder.symlink_to(disk)
    pets.write_text("a cat\na dog\na fox\n")
    recipes = manifest.recipes(root)
    with pytest.raises(Pool5Error, match="Mount"):
        retag(root, pets)
    assert manifest.recipes(root) == recipes
    (tmp_path / "unmounted").rename(disk)
    retag(root, pets)
    assert first_tags(root) == ["a cat", "a dog", "a fox"] and folder.is_symlink()
