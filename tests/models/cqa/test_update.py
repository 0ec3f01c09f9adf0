"""A default run in service: updates, experts who come and go, and what `predict` says of the asker."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

from models import load, train
from models.cqa.model import Cqa
from models.resources import Resources
from stores import removals
from stores.errors import InputError
from stores.tables import bind_images, read_table
from tests.models.cqa.builders import without

START = datetime(2020, 1, 1, tzinfo=UTC)
TOPICS = [("kitten", "Cats", "ann"), ("puppy", "Dogs", "bob"), ("engine", "Cars", "cyd")]
QUICK = {"encoder": "none", "epochs": 2, "refit": False, "test_share": 0, "validation_share": 0}


ORDER = np.random.default_rng(0).permutation(600) % len(TOPICS)  # in turns, the longest absent would be the likeliest
CATS = np.flatnonzero(ORDER == 0).tolist()


def asked(numbers, **changes):
    """Dated questions, each answered by its topic's expert. Those after the first 600 are all on cats."""
    rows = []
    for number in numbers:
        word, category, expert = TOPICS[ORDER[number] if number < len(ORDER) else 0]
        row = {"question_id": f"q{number}", "text": f"my {word}", "author": f"asker{number % 7}"}
        row |= {"created_at": START + timedelta(hours=number), "categories": [category], "answerers": [expert]}
        rows.append(row | changes)
    return rows


def later(count):
    """Questions on all topics that follow the first 600."""
    rows = asked(range(count))
    return [
        row | {"question_id": f"later{i}", "created_at": START + timedelta(hours=600 + i)} for i, row in enumerate(rows)
    ]


def table(rows):
    return read_table("questions", rows)


def fit(rows, folder, store="no-store", **settings):
    return train("cqa", rows, store, folder / "run", settings=QUICK | settings, device="cpu", progress=False)


def ask(model, text, top=5, exclude=frozenset(), **columns):
    return model.predict(table([{"question_id": "new", "text": text, **columns}]), top, exclude)[0]


def restored(model):
    vocabulary, tensors = model.state()
    copy = Cqa(model.config, model.resources)
    copy.restore(vocabulary, {name: torch.as_tensor(values).clone() for name, values in tensors.items()})
    return copy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fit(asked(range(600)), tmp_path_factory.mktemp("update")).folder


@pytest.fixture
def model(folder):
    return load(folder, device="cpu").model


@pytest.mark.parametrize("count", [6, 60])  # too few for the probes to be fitted again, and enough
def test_a_newcomer_becomes_an_expert_on_their_topic(model, count):
    assert model.update(table(asked(range(600, 600 + count), answerers=["ann", "dee"]))) == []
    assert "dee" in ask(model, "my kitten")["experts"]
    kitten, puppy = model.scorer.score(table(asked([700]) + asked([707], text="my puppy")))["experts"].labels[:, 3]
    assert kitten > puppy
    assert ask(restored(model), "my kitten") == ask(model, "my kitten")


def test_answers_add_up_over_updates_and_a_repeated_row_counts_once(model):
    for _ in range(3):
        model.update(table(asked([600], answerers=["dee"])))
    assert "dee" not in ask(model, "my kitten")["experts"]
    model = restored(model)
    model.update(table(asked([603], answerers=["dee"])))
    assert "dee" in ask(model, "my kitten")["experts"]


def test_the_training_rows_again_change_nothing(model):
    expected = ask(model, "my puppy", author="asker1")
    assert model.update(table(asked(range(600)))) == []
    assert ask(model, "my puppy", author="asker1") == expected


def test_a_known_id_replaces_its_answers_and_keeps_what_the_row_leaves_out(model):
    model.update(table(without(asked(CATS, answerers=["dee"]), "categories", "created_at")))
    row = ask(model, "my kitten")
    assert (row["experts"][0], row["categories"]) == ("dee", ["Cats"])
    experts = model.scorer.tasks["experts"]
    assert (experts.names, experts.counts) == (["ann", "bob", "cyd", "dee"], [0, 200, 200, 200])


def test_the_first_expert_ever_to_leave_gives_way_to_their_successor(model):
    model.update(table([row | {"answerers": ["dee"]} if row["answerers"] == ["ann"] else row for row in later(150)]))
    assert [ask(model, text)["experts"][0] for text in ("my kitten", "my puppy")] == ["dee", "bob"]


def test_updates_in_parts_remember_what_one_update_does(folder):
    rows = asked(range(600, 720), answerers=["ann", "dee"])
    whole, parts = (load(folder, device="cpu").model for _ in range(2))
    whole.update(table(rows))
    for part in (rows[:70], rows[50:]):
        parts.update(table(part))
    expected = ask(whole, "my kitten")
    assert ask(parts, "my kitten")["expert_scores"] == pytest.approx(expected["expert_scores"], abs=1e-3)


def test_scores_fall_when_the_experts_stop_answering(model):
    assert ask(model, "my kitten")["expert_scores"][0] > 0.9
    model.update(table([row | {"answerers": [f"passer-by-{i}"]} for i, row in enumerate(asked(range(600, 700)))]))
    assert ask(model, "my kitten")["expert_scores"][0] < 0.1


def test_undated_rows_are_the_latest_history(model):
    model.update(table(without(asked(range(600, 700), answerers=[]), "created_at")))
    assert ask(model, "my kitten")["expert_scores"][0] < 0.1


def test_a_new_category_makes_a_training_due_for_as_long_as_it_is_missing(model):
    (rare,) = model.update(table(asked([0], categories=["Birds"])))
    assert rare == 'These categories are new: "Birds". A full `train` adds each once it has 3 questions.'
    (common,) = model.update(table(asked(range(600, 604), categories=["birds"])))
    assert '"Birds"' in common and "common enough" in common
    assert restored(model).update(table(asked([604]))) == [common]


def test_a_doubled_forum_makes_a_training_due(model):
    (sentence,) = model.update(table(asked(range(600, 1201))))
    assert "added 601 questions to the 600" in sentence


def test_a_full_pool_a_new_task_and_first_pictures_make_a_training_due(tmp_path):
    model = fit(without(asked(range(60)), "categories"), tmp_path, max_experts=3, epochs=1).model
    task, pictures, pool = model.update(table(asked(range(60, 80), answerers=["dee"], image="a.jpg")))
    assert "has no categories" in task
    assert "have pictures" in pictures
    assert 'no room for "dee"' in pool


def test_an_update_that_would_leave_a_task_empty_is_refused(model):
    with pytest.raises(InputError, match="no question with the run's categories"):
        model.update(table(asked(range(600), categories=["Birds"])))
    assert ask(model, "my kitten")["categories"] == ["Cats"]


def test_probes_that_learned_from_more_than_is_remembered_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("models.cqa.default.questions.MAX_SAVED", 30)
    model = fit(asked(range(90)), tmp_path, epochs=1).model
    probes = model.scorer.builders["experts"].probes.tfidf
    model.update(table(asked(range(90, 120), answerers=["dee"])))
    assert len(model.scorer.questions) == 30
    assert "dee" in ask(model, "my kitten")["experts"]
    np.testing.assert_array_equal(model.scorer.builders["experts"].probes.tfidf[..., :3], probes)


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_removed_picture_leaves_no_trace_in_the_memory_or_the_probes(pictured, tmp_path, is_edited):
    store, rows = shutil.copytree(pictured[0], tmp_path / "store"), pictured[1]
    run = fit(rows, tmp_path, store, tasks="categories", epochs=1)
    (gone,) = bind_images(table(rows[:1]), store).image_hashes
    assert gone in run.model.state()[0]["pictures"]
    expected = restored(run.model)
    expected.resources = expected.scorer.resources = Resources("no-store", "cpu")
    expected.update(bind_images(table([rows[0] | {"image": None}, *rows[1:]]), store))

    removals.add(store, [gone])
    run.model.update(table([rows[0] | {"image": None} if is_edited else rows[3]]))  # neither has a picture
    vocabulary, tensors = run.model.state()
    assert gone not in vocabulary["pictures"]
    assert len(tensors["memory/picture"]) == 149
    name = "categories evidence/picture_probes"
    np.testing.assert_allclose(tensors[name], expected.state()[1][name], atol=1e-5)

    storeless = load(run.folder, tmp_path / "nowhere", device="cpu").model
    assert storeless.update(table(without(pictured[2], "image"))) == []


def test_only_a_default_run_of_this_format_can_be_updated(model, tmp_path):
    chance = train("cqa", asked(range(30)), out=tmp_path / "run", variant="random", progress=False)
    released = load(Path(__file__).parents[1] / "runs" / "format1" / "cqa", device="cpu")
    assert (model.can_update, chance.model.can_update, released.model.can_update) == (True, False, False)


def test_excluded_users_give_way_and_the_others_keep_their_scores(model):
    model.calibration.weights["experts"] = [[1, 1], [2, 2], [0, 0]]  # the first place counts for much
    everyone, rest = ask(model, "my kitten", 3), ask(model, "my kitten", 2, frozenset({"ann", "cats", "nobody"}))
    assert (rest["experts"], rest["expert_scores"]) == (everyone["experts"][1:], everyone["expert_scores"][1:])
    assert rest["categories"] == ["Cats"]
    assert ask(model, "my kitten", 2, frozenset({"ann", "bob", "cyd"}))["experts"] == []


def test_an_asker_is_known_once_they_have_asked_or_answered(model):
    authors = ["asker1", "@Bob", "stranger", None]
    assert [ask(model, "hello", author=name)["known_author"] for name in authors] == [True, True, False, None]
    model.update(table(asked([600], author="stranger")))
    assert ask(model, "hello", author="stranger")["known_author"]


def test_an_expert_who_has_left_falls_behind_those_who_seldom_answer(tmp_path):
    rng = np.random.default_rng(0)
    occasional = [f"helper{number}" for number in range(6)]
    rows = without(asked(range(900), text="help"), "categories", "author")
    for number, row in enumerate(rows):
        row["answerers"] = ["host", *(user for user in occasional if rng.random() < 0.02)]
        row["answerers"] += ["gone"] * (number < 750 and rng.random() < 0.6)
    model = fit(rows, tmp_path, epochs=4).model
    assert ask(model, "help", created_at=START + timedelta(hours=700))["experts"][:2] == ["host", "gone"]
    assert "gone" not in ask(model, "help")["experts"]


def test_nobody_has_left_when_all_questions_share_one_time(tmp_path):
    rows = sorted(asked(range(150), created_at=START), key=lambda row: row["answerers"])
    row = ask(fit(rows, tmp_path, tasks="experts").model, "my kitten")
    assert (row["experts"][0], row["expert_scores"][0] > 0.8) == ("ann", True)
