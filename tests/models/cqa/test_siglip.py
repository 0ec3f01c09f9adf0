"""What the default does with SigLIP's text tower: the categories' names, and the titles."""

import numpy as np
import pytest

from models import load, train
from models.cqa.default.siglip_texts import embed_with_siglip
from models.cqa.default.titles import TitleCorrection
from models.resources import Resources
from pipeline.networks.siglip_text import TextTower
from pipeline.specs import SPECS
from stores.errors import InputError
from tests.builders import build_store
from tests.models.builders import tiny_encoder
from tests.models.cqa.builders import TOPICS, questions, without

KNOWN_WORDS = ("cats", "dogs", "cars")


@pytest.fixture
def embedded(monkeypatch):
    """Replaces the tower by one that knows three words, and lists the texts that it is given."""
    seen = []

    def embed(texts, resources):
        seen.extend(texts)
        vectors = np.zeros((len(texts), 8), np.float32)
        vectors[:, :3] = [[word in text.lower() for word in KNOWN_WORDS] for text in texts]
        return vectors

    monkeypatch.setattr("models.cqa.default.names.embed_with_siglip", embed)
    monkeypatch.setattr("models.cqa.default.scorer.embed_with_siglip", embed)
    monkeypatch.setattr("models.cqa.default.scorer.MIN_TITLES", 30)
    monkeypatch.setattr("stores.hub.SIGLIP", "none")  # as in the built store's recipe
    return seen


def fit(rows, pictures, tmp_path, **settings):
    arrays = {"resnet50-mean": pictures, "siglip": pictures}
    store = build_store(tmp_path / "store", [f"{number}.jpg" for number in range(len(pictures))], arrays).root
    settings |= {"encoder": tiny_encoder(tmp_path / "encoder"), "tasks": "categories", "epochs": 1, "refit": False}
    return train("cqa", rows, store, tmp_path / "run", settings=settings, device="cpu", progress=False)


def test_pictures_are_matched_with_the_names_and_without_titles_a_loaded_run_needs_no_tower(tmp_path, embedded):
    rows, maps = questions(80)
    run = fit(rows, maps.mean((1, 2)), tmp_path, siglip_titles=0)
    embedded.clear()
    loaded = load(run.folder, tmp_path / "store", device="cpu")
    assert loaded.predict(rows) == run.predict(rows)
    assert embedded == []
    scorer = loaded.model.scorer
    assert list(scorer.reader.picture_sets) == ["siglip", "resnet50-mean"]  # neighbours are found by the first
    for matches in scorer.names["categories"].picture_matches(np.eye(16)[:3]):
        assert [scorer.tasks["categories"].names[best] for best in matches.argmax(1)] == list(TOPICS)


def test_a_title_that_only_siglip_understands_decides_the_category(tmp_path, embedded):
    rng = np.random.default_rng(0)
    rows = []
    for number, topic in enumerate(rng.integers(3, size=160)):
        # Every title is a new word, and its telling part lies beyond the stem and the encoder's one token.
        title = f"item item item {number:05}{KNOWN_WORDS[topic]}"
        row = {"question_id": number, "title": title, "text": "help", "image": f"{number}.jpg"}
        rows.append(row | {"categories": [f"class{topic}"]})
    run = fit(rows[:120], rng.random((160, 8)), tmp_path, siglip_titles=50, max_tokens=2)
    assert len({text for text in embedded if text.startswith("item")}) == 50 + 24  # the sample and the held-out parts
    unseen = rows[120:]
    assert run.evaluate(unseen).metrics["micro_f1"] > 0.95
    loaded = load(run.folder, tmp_path / "store", device="cpu")
    assert loaded.predict(unseen) == run.predict(unseen)
    updated = loaded.update(unseen[:20], out=tmp_path / "updated")
    assert updated.evaluate(unseen[20:]).metrics["micro_f1"] > 0.95

    embedded.clear()
    assert run.evaluate(without(unseen, "image")).metrics["micro_f1"] < 0.7
    assert embedded == []


def test_titles_that_are_noise_do_not_learn_their_own_labels():
    rng = np.random.default_rng(0)
    titles = rng.normal(size=(200, 300)).astype(np.float32)
    truth = np.eye(2, dtype=bool)[rng.integers(2, size=200)]
    _, logits = TitleCorrection.fit(titles, np.zeros((200, 2)), truth, np.zeros((2, 300, 2)), (1.5, 12))
    assert ((logits > 0) == truth).mean() < 0.65


def test_the_tower_cuts_long_texts_and_refuses_other_weights():
    recipe = SPECS["siglip"].recipe()
    resources = Resources(device="cpu", recipes={"siglip": recipe})
    short, long, empty = embed_with_siglip(["Black-and-White dog!", "black and white dog " * 99, ""], resources)
    assert short @ TextTower().embed(["black and white dog"])[0] > 0.999
    assert long @ short > empty @ short
    with pytest.raises(InputError, match="weights_hash"):
        embed_with_siglip(["dog"], Resources(device="cpu", recipes={"siglip": recipe | {"weights_hash": "other"}}))
    assert list(resources.encoders.hashes) == [SPECS["siglip"].repo]
    other_tower = dict.fromkeys(resources.encoders.hashes, "other")
    with pytest.raises(InputError, match="not those that the run was trained with"):
        embed_with_siglip(["dog"], Resources(device="cpu", recipes={"siglip": recipe}, encoder_hashes=other_tower))
