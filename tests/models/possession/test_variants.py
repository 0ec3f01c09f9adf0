"""The two variants that the paper mentions outside its tables."""

import pytest

from models import load, train
from stores.errors import InputError
from tests.models.cqa.builders import without


@pytest.fixture
def fit(constructed, vectors, tmp_path):
    def fit(variant, rows=constructed[0], **settings):
        settings = {"vectors": vectors, "epochs": 5, "hidden": 8, "learning_rate": 0.05} | settings
        options = {"variant": variant, "settings": settings, "device": "cpu", "progress": False}
        rows = without(rows, "type", "before", "during")
        return train("possession", rows, constructed[1], tmp_path / "run", **options)

    return fit


def chances(run, text, image):
    (row,) = run.predict([{"post_id": "new", "text": text, "possessee": "bike", "image": image}])
    return row["prob_existence_yes"], row["prob_interest_yes"]


def test_image_only_reads_the_picture_and_no_word(fit):
    run = fit("image-only")
    assert run.metrics["test"]["metrics"]["existence/macro(yes+never)/f1"] >= 0.9
    assert chances(run, "I love the bike", "0.jpg") == chances(run, "bike, I hate", "0.jpg")


def test_image_only_needs_pictures(fit, constructed):
    with pytest.raises(InputError, match="no pictures"):
        fit("image-only", without(constructed[0], "image"))


def test_one_hot_tags_tell_with_no_word_vectors_for_them(fit, constructed, tmp_path):
    (tmp_path / "vectors.txt").write_text("love 1 0\nhate 0 1\n")
    run = fit("text-one-hot-tags", vectors=[tmp_path / "vectors.txt"])
    assert run.metrics["test"]["metrics"]["existence/macro(yes+never)/f1"] >= 0.9
    lstms = load(run.folder, constructed[1], device="cpu").model.scorers["lstm"]
    assert "whipped cream" in lstms.one_hot_tags
    assert lstms.networks["existence_network"].tags is None


def test_the_default_network_refuses_their_settings(fit):
    with pytest.raises(InputError, match="Add --preset paper"):
        fit("text-both", vectors=[], text=False)
