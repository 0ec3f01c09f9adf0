"""What holds under both presets."""

import json

import pytest
from click.testing import CliRunner

from cli import main
from models import load, train
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import write_rows
from tests.builders import build_store
from tests.models.cqa.builders import SMALL, questions, without

SETTINGS = {"paper": SMALL | {"epochs": 2}, "default": {"encoder": "none", "epochs": 2}}
presets = pytest.mark.parametrize("preset", ["default", "paper"])


def fit(rows, store, out, preset, **settings):
    return train(
        "cqa", rows, store, out, preset=preset, settings=SETTINGS[preset] | settings, device="cpu", progress=False
    )


@presets
def test_a_task_that_never_saw_a_picture_ignores_them(pictured, tmp_path, preset):
    store, rows, unseen = pictured
    rows = [row | {"categories": []} if row["image"] else row for row in rows]
    run = load(fit(rows, store, tmp_path / "run", preset, epochs=1).folder, store)
    shown, hidden = run.predict(unseen), run.predict(without(unseen, "image"))
    assert [row["category_scores"] for row in shown] == [row["category_scores"] for row in hidden]
    assert [row["expert_scores"] for row in shown] != [row["expert_scores"] for row in hidden]


@pytest.mark.parametrize(("preset", "stop"), [("default", "experts epoch 2"), ("paper", "experts stage 2 epoch 2")])
def test_a_resumed_run_equals_an_unbroken_one(pictured, tmp_path, monkeypatch, preset, stop):
    store, rows, unseen = pictured
    settings = {"tasks": "experts", "refit": False}
    expected = fit(rows, store, tmp_path / "whole", preset, **settings).predict(unseen)

    def interrupt(_, message):
        if message.startswith(stop):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("models.training.checkpoint.CHECKPOINT_SHARE", 1)
        patch.setattr(Trainer, "say", interrupt)
        fit(rows, store, tmp_path / "broken", preset, **settings)
    assert fit(rows, store, tmp_path / "broken", preset, **settings).predict(unseen) == expected


@presets
def test_pictures_can_be_turned_off_and_a_child_brings_its_parent(pictured, tmp_path, preset):
    store, rows, unseen = pictured
    run = fit(rows, store, tmp_path / "run", preset, pictures=False, tasks="categories", refit=False, epochs=6)
    assert not run.description["recipes"]
    children = [row["categories"] for row in run.predict(unseen) if "Pets > Dogs" in row["categories"]]
    assert children
    assert all(names.index("Pets") < names.index("Pets > Dogs") for names in children)


@pytest.mark.parametrize(("preset", "setting"), [("default", {"dropout": 0.1}), ("paper", {"history": False})])
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, preset, setting):
    with pytest.raises(InputError, match=r"Leave (it )?out"):
        fit([], tmp_path, tmp_path / "run", preset, **setting)


def test_the_default_reads_siglip_embeddings(tmp_path):
    rows, maps = questions(160)
    build_store(tmp_path / "store", [f"{number}.jpg" for number in range(160)], {"siglip": maps.mean((1, 2))})
    run = fit(rows[:120], tmp_path / "store", tmp_path / "run", "default", tasks="categories", refit=False)
    assert run.evaluate(rows[120::4]).metrics["exact_match"] > 0.8  # their text says nothing


def test_the_commands_train_predict_and_compare_from_a_csv(tmp_path):
    write_rows(without(questions(80)[0], "image"), data := tmp_path / "questions.csv")
    quick = ["--data", data, "--set", "encoder=none", "--set", "epochs=1"]
    commands = (
        ["train", "cqa", *quick, "--no-refit", "--out", tmp_path / "run"],
        ["predict", tmp_path / "run", "--data", data, "--out", tmp_path / "out.jsonl", "--top", 1],
        ["compare", "cqa", "--data", data, "--variant", "random", "--seeds", 2, "--json"],
    )
    results = [CliRunner().invoke(main, [*map(str, command)], catch_exceptions=False) for command in commands]
    assert [result.exit_code for result in results] == [0, 0, 0]
    predicted = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1])
    assert predicted["experts"] == questions(80)[0][1]["answerers"][:1]
    assert json.loads(results[2].stdout)[0]["seeds"] == [0, 1]


def test_folds_add_up_questions_but_not_labels(tmp_path):
    metrics = fit(without(questions(60)[0], "image"), tmp_path, tmp_path / "run", "default", folds=3, epochs=1).metrics
    counts, first = metrics["test"]["counts"], metrics["folds"][0]["counts"]
    assert (counts["questions"], counts["categories"], counts["experts"]) == (60, first["categories"], first["experts"])


def test_a_question_without_labels_is_not_counted_as_trained_on(tmp_path):
    rows = without(questions(60)[0], "image")
    run = fit(rows[:50] + without(rows[50:], "categories", "answerers"), tmp_path, tmp_path / "run", "default")
    assert run.metrics["rows"]["in the saved model"] == 50
    assert "rows seen in training" not in run.evaluate(rows[50:]).counts
