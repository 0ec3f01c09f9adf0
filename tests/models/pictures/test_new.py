"""Pictures that no store has give the answers that the store's give."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import pipeline
from models import load, train
from models.pictures import binding, new
from pipeline.tags import tagging, vocabulary
from stores import FeatureStore, InputError, manifest
from stores.keys import content_hash
from stores.upkeep.remove import remove
from tests.models.builders import tiny_encoder
from tests.pipeline.pictures import jpeg, write, write_tiny_weights

PICTURES = 12
SCORES = {"camn": "scores", "cqa": "category_scores", "possession": "prob_existence_yes"}


def row(number, image):
    """It serves as a post, a question and a pair."""
    keys = {"post_id": number, "question_id": number, "author": "ann"}
    return keys | {"text": "Look at the bike", "possessee": "bike", "image": image}


def labelled(number):
    kind = number % 2
    labels = {"mentions": [f"user{kind}"], "categories": [f"kind{kind}"], "existence": ["yes", "never"][kind]}
    return row(number, f"{number % PICTURES}.jpg") | labels | {"text": f"{number} Look at the bike"}


class World:
    """A store made by tiny networks, with a vocabulary that pool5 does not ship, and a default run of each model."""

    def __init__(self, folder):
        self.folder, self.store = folder, folder / "store"
        self.options = {"device": "cpu", "weights": write_tiny_weights(folder / "weights")}
        files = {f"{number}.jpg": jpeg(number) for number in range(PICTURES)}
        self.crawl = write(folder / "crawl", files | {"cut.jpg": jpeg(0)[:900]})
        manifest.create(self.store)
        tagging.add_set(self.store, "tags", vocabulary.DEFAULT.read_bytes().replace(b"cat", b"cax", 1))
        pipeline.extract(self.crawl, self.store, features="resnet50,resnet50-mean,tags", quiet=True, **self.options)
        self.encoder = tiny_encoder(folder / "encoder")
        for model in SCORES:
            self.train(model, model)

    def train(self, model, name, **options):
        settings = {"encoder": self.encoder, "epochs": 2, "precision": "float32", "refit": False}
        if model == "cqa":  # the tiny SigLIP has no text tower
            settings["features"] = ["resnet50"]
        rows, out = map(labelled, range(72)), self.folder / name
        return train(model, rows, self.store, out, settings=settings, progress=False, **self.options, **options)

    def load(self, name, store="nowhere"):
        return load(self.folder / name, self.folder / store, **self.options)

    def scores(self, name, *images, store="nowhere", **options):
        rows = [row(f"new{number}", image) for number, image in enumerate(images)]
        return [found[SCORES[name]] for found in self.load(name, store).predict(rows, **options)]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    yield World(tmp_path_factory.mktemp("new"))
    pipeline.unload()


def assert_close(found, expected):
    assert found == [pytest.approx(scores, abs=2e-3) for scores in expected]


@pytest.mark.parametrize("model", SCORES)
def test_a_run_with_no_store_scores_as_it_does_from_the_store(world, model, monkeypatch):
    monkeypatch.setattr(binding, "PICTURES_AT_ONCE", 2)
    monkeypatch.setattr(new, "MOST_IN_MEMORY", 3)
    stored = world.scores(model, "0.jpg", "1.jpg", "2.jpg", "3.jpg", "0.jpg|4.jpg", None, store="store")
    opened = Image.open(io.BytesIO(jpeg(3)))
    given = [world.crawl / "0.jpg", str(world.crawl / "1.jpg"), jpeg(2), opened, [jpeg(0), world.crawl / "4.jpg"], None]
    assert_close(world.scores(model, *given), stored)
    assert stored[0] != stored[1]


def test_stored_and_new_pictures_go_together_and_the_store_is_not_changed(world):
    drawn = Image.open(io.BytesIO(jpeg(50))).copy()
    mixed = world.scores("possession", ["0.jpg", jpeg(50)], "1.jpg", drawn, store="store")
    assert_close(mixed, world.scores("possession", [jpeg(0), jpeg(50)], jpeg(1), drawn))
    assert len(FeatureStore(world.store).arrays("siglip")) == PICTURES


def test_a_table_file_has_its_pictures_beside_it_or_in_it(world, tmp_path):
    expected = world.scores("possession", jpeg(50))
    write(tmp_path, {"photos/new.jpg": jpeg(50)})
    pd.DataFrame([row(0, "photos\\new.jpg")]).to_csv(tmp_path / "drafts.csv")
    pd.DataFrame([row(0, {"bytes": jpeg(50), "path": None})]).to_parquet(tmp_path / "drafts.parquet")
    for name in ("drafts.csv", "drafts.parquet"):
        assert [world.load("possession").predict(tmp_path / name)[0]["prob_existence_yes"]] == expected
    assert world.scores("possession", "new.jpg", store="store", images_root=tmp_path / "photos") == expected


def test_a_file_is_never_taken_for_the_stores_picture_of_the_same_name(world, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"1.jpg": jpeg(50), "77.jpg": jpeg(51)}))
    with pytest.raises(InputError, match=r"(?s)row 1: .*matches different images.*crawl/1\.jpg"):
        world.scores("camn", "1.jpg", store="store")
    with pytest.raises(InputError, match=r"row 2: the picture '2\.jpg' is no file, as '77\.jpg' is"):
        world.scores("camn", "77.jpg", "2.jpg", store="store")
    found = world.scores("camn", "1.jpg", "2.jpg", store="store", images_root=".", missing_images="mask")
    assert_close(found, world.scores("camn", jpeg(50), None))


@pytest.mark.parametrize(
    ("image", "message"),
    [(b"<html>404</html>", "cannot be used"), (jpeg(0)[:900], "cannot be used"), ("absent.jpg", "is no file in")],
    ids=["page", "cut", "absent"],
)
def test_a_bad_picture_names_its_row_unless_it_is_masked(world, image, message):
    with pytest.raises(InputError, match=f"row 2: the picture .*{message}.*--missing-images mask"):
        world.scores("possession", jpeg(1), image)
    masked = world.scores("possession", jpeg(1), image, jpeg(2), missing_images="mask")
    assert_close(masked, world.scores("possession", jpeg(1), None, jpeg(2)))


def test_a_picture_that_the_store_set_aside_or_removed_stays_masked(world):
    remove(["0.jpg"], shutil.copytree(world.store, world.folder / "copy"))
    found = world.scores("possession", world.crawl / "cut.jpg", world.crawl / "0.jpg", jpeg(0), store="copy")
    assert_close(found, world.scores("possession", None) * 3)


@pytest.mark.parametrize("model", ["camn", "cqa"])
def test_an_update_takes_new_pictures_in_and_drops_any_of_a_rows_that_was_removed(world, model, tmp_path):
    store = shutil.copytree(world.store, tmp_path / "store")
    run = load(world.folder / model, store, **world.options)
    first = run.update([labelled(100) | {"image": [jpeg(50), "3.jpg"]}], tmp_path / "first")
    remove([gone := content_hash(jpeg(3))], store)
    second = first.update([labelled(101)], tmp_path / "second")
    before, after = ((run.folder / "vocabulary.json").read_text() for run in (first, second))
    assert f"{content_hash(jpeg(50))}|{gone}" in before and gone not in after


def test_a_run_that_reads_only_tags_is_held_to_the_weights_that_made_them(world, tmp_path):
    run = world.train("possession", "tags", variant="text-tags")
    assert Path(run.folder, "tags.safetensors").exists()
    assert world.load("tags").predict([row(0, jpeg(1))]) == run.predict([row(0, "1.jpg")])
    with pytest.raises(InputError, match="weights"):
        load(run.folder, "nowhere", device="cpu", weights=write_tiny_weights(tmp_path, 1)).predict([row(0, jpeg(1))])
