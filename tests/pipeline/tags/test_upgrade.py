"""A store that release 0.1.0 tagged, under today's default vocabulary."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import cli
from pipeline.repair import check
from pipeline.retag import retag
from pipeline.tags import tagging
from pipeline.tags.vocabulary import DEFAULT, Vocabulary
from stores import FeatureStore, manifest
from stores.tags import to_tags

RELEASED = Path(__file__).parents[2] / "stores/format1"


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "store")


def hashes(store):
    return sorted(key.decode() for shard, used in store.arrays("siglip").distinct() for key in shard.keys[used])


def tags(root):
    store = FeatureStore(root)
    return store.tags(hashes(store))


def made_with(vocabulary, root):
    store = FeatureStore(root)
    return to_tags(vocabulary.tag(store.features("siglip", hashes(store))))


def test_its_own_vocabulary_still_gives_the_same_tags_and_scores(root):
    assert made_with(tagging.vocabularies(root)["tags"], root) == tags(root)


def test_a_lost_vocabulary_is_repaired_with_the_released_one(root):
    before = tags(root)
    manifest.vocabulary_path(root, "tags").unlink()
    for path in root.glob("tags/*.parquet"):
        path.unlink()
    assert "Repaired" in check(root, repair=True)
    assert tags(root) == before


def test_tag_moves_it_to_the_default_and_back(root):
    before, recipes = tags(root), manifest.recipes(root)
    output = CliRunner().invoke(cli.main, ["tag", "--store", str(root)]).output
    assert "--vocabulary default-0.1" in output
    assert tags(root) == made_with(Vocabulary.load(DEFAULT), root) != before
    assert "sound" in check(root)
    again = retag(root)
    assert (again.images, again.replaced) == (0, False)
    retag(root, "default-0.1")
    assert tags(root) == before and manifest.recipes(root) == recipes  # which a trained run insists on


@pytest.mark.parametrize("step", ["pipeline.tags.tagging.atomic_path", "stores.manifest.write"])
@pytest.mark.parametrize("then", ["repair", "tag"])
def test_an_interrupted_move_loses_no_set(root, monkeypatch, step, then):
    retag(root, "default-0.1")  # which only migrates the store
    before = tags(root)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(step, lambda *_: 1 / 0)
        retag(root)
    if then == "repair":
        check(root, repair=True)
        assert tags(root) == before
    else:
        retag(root)
        assert tags(root) == made_with(Vocabulary.load(DEFAULT), root)
    assert "sound" in check(root)
