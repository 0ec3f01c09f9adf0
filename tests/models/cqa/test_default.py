from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import Ridge

from models import load, train
from models.cqa.default import evidence, scorer
from models.cqa.default.neighbours import Neighbours
from models.cqa.default.network import EvidenceNetwork
from models.cqa.default.ridge import fit_ridge, predict_ridge
from models.text.encoder import MULTILINGUAL
from stores.tables import read_table
from tests.models.builders import tiny_encoder
from tests.models.cqa.builders import without
from tests.models.cqa.japanese import japanese_questions

QUICK = {"encoder": "none", "epochs": 3, "refit": False}


def fit(rows, tmp_path, store="no-store", device="cpu", **settings):
    return train("cqa", rows, store, tmp_path / "run", settings=QUICK | settings, device=device, progress=False)


def blank(count, **columns):
    """Questions whose text says nothing. Each column is a function of the row's number."""
    return [{"question_id": str(i), "text": "help", **{k: f(i) for k, f in columns.items()}} for i in range(count)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, pictured, tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    return fit(pictured[1], folder, pictured[0], request.param, encoder=tiny_encoder(folder / "encoder"), refit=True)


def test_text_and_picture_together_answer_every_kind_of_question(run, pictured):
    result = run.evaluate(pictured[2])
    assert result.metrics["exact_match"] > 0.95 > 0.5 > result.baselines["most frequent"]["exact_match"]
    assert result.metrics["mrr"] > 0.95


def test_the_picture_weighs_more_where_the_answer_depends_on_it(run, pictured):
    weights = np.array([row["picture_weight"] for row in run.predict(pictured[2])])
    kinds = np.array([row["kind"] for row in pictured[2]])
    assert weights[kinds == "picture tells"].mean() > weights[kinds == "picture unrelated"].mean() + 0.2
    assert not weights[kinds == "no picture"].any()


def test_predict_gives_the_parent_then_the_child_and_the_top_experts(run):
    (row,) = run.predict([{"question_id": "new", "text": "My puppy"}], top=2)
    assert row["categories"] == ["Pets", "Pets > Dogs"]
    assert (row["experts"][0], len(row["experts"])) == ("bob", 2)
    assert row["expert_scores"] == sorted(row["expert_scores"], reverse=True)


def test_an_expert_is_not_sent_their_own_question(run):
    (row,) = run.predict([{"question_id": "new", "text": "My puppy", "author": "@Bob"}])
    assert sorted(row["experts"]) == ["ann", "cyd"]


def test_a_loaded_run_predicts_the_same_and_reads_no_labels(run, pictured):
    loaded = load(run.folder, pictured[0], device=run.model.resources.device.type)
    assert loaded.predict(without(pictured[2], "categories", "answerers")) == run.predict(pictured[2])


def test_examples_point_at_the_telling_word(run):
    table = read_table("questions", [{"question_id": "new", "text": "what is this kitten"}])
    (example,) = run.model.evaluate(table, examples=1).examples
    assert example.words[np.argmax(example.word_weights)] == "kitten"


@pytest.mark.parametrize(
    ("dropped", "kept", "empty"), [("answerers", "micro_f1", "experts"), ("categories", "mrr", "categories")]
)
def test_one_kind_of_label_trains_one_task(pictured, tmp_path, dropped, kept, empty):
    run = fit(without(pictured[1], dropped, "image"), tmp_path)
    assert {"micro_f1", "mrr"} & set(run.metrics["test"]["metrics"]) == {kept}
    assert run.predict(pictured[2])[0][empty] == []


def test_labels_that_are_noise_are_not_learned(tmp_path):
    """The network would fit these if a question's own labels reached its evidence."""
    rng = np.random.default_rng(0)
    rows = blank(
        300,
        text=lambda i: " ".join(f"w{n}" for n in rng.integers(500, size=20)),
        author=lambda i: f"u{i}",
        created_at=lambda i: datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=i),
        answerers=lambda i: [f"e{rng.integers(2)}"],
    )
    assert fit(rows, tmp_path, validation_share=0).metrics["curves"]["experts"][-1]["loss"] > 1.2  # 2 ln 2 is 1.39


def test_history_finds_the_askers_usual_expert(tmp_path):
    rows = blank(200, author=lambda i: f"u{i % 10}", answerers=lambda i: [f"e{i % 10 // 2}"])
    assert fit(rows, tmp_path).metrics["test"]["metrics"]["mrr"] == 1
    assert fit(rows, tmp_path / "off", history=False).metrics["test"]["metrics"]["mrr"] < 0.7


def test_a_new_question_goes_to_whoever_is_active_now(tmp_path):
    start = datetime(2020, 1, 1, tzinfo=UTC)
    rows = blank(
        500, created_at=lambda i: start + timedelta(hours=i), answerers=lambda i: ["old" if i < 330 else "new"]
    )
    run = fit(rows, tmp_path, refit=True)
    asked = [{"question_id": "a", "text": "help", "created_at": start + timedelta(hours=100)}, *blank(1)]
    assert [row["experts"][0] for row in run.predict(asked)] == ["old", "new"]


def test_a_table_past_the_sample_sizes_still_trains(pictured, tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "MAX_NETWORK_ROWS", 60)
    monkeypatch.setattr(evidence, "QUESTIONS_AT_ONCE", 16)
    monkeypatch.setattr("models.cqa.default.questions.MAX_SAVED", 50)
    assert fit(pictured[1], tmp_path, pictured[0]).evaluate(pictured[2]).metrics["micro_f1"] > 0.85


def test_japanese_works_for_words_that_training_never_saw(tmp_path):
    seen, unseen = japanese_questions()
    run = fit(seen, tmp_path, encoder="auto")
    assert run.model.scorer.reader.encoder == MULTILINGUAL
    assert run.evaluate(unseen).metrics["top1"] > 0.7  # chance is 0.25


@pytest.mark.parametrize(("form", "width"), [(np.asarray, 30), (np.asarray, 100), (sparse.csr_matrix, 30)])
def test_ridge_agrees_with_scikit_learn(form, width):
    rng = np.random.default_rng(0)
    features, targets = rng.random((80, width), dtype=np.float32), rng.random((80, 3)) < 0.3
    expected = Ridge(alpha=2 * features.var(0).sum()).fit(features, targets * 1.0).predict(features)
    weights = fit_ridge(form(features), targets, [9, 2])
    np.testing.assert_allclose(predict_ridge(form(features), weights)[1], expected, atol=0.01)


def test_the_network_learns_from_no_more_rows_than_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "MAX_NETWORK_ROWS", 45)
    sizes, initialise = [], EvidenceNetwork.initialise
    monkeypatch.setattr(
        EvidenceNetwork, "initialise", lambda self, batch: sizes.append(len(batch["truth"])) or initialise(self, batch)
    )
    fit(blank(250, answerers=lambda i: [f"e{i % 2}"]), tmp_path, epochs=1)
    assert sizes == [45]


def test_closeness_is_the_nearest_question_with_each_label_however_rare():
    truth = sparse.csr_matrix(np.array([[1, 0, 0]] + [[0, 1, 0]] * 30 + [[0, 0, 1]] * 9, dtype=np.float32))
    nearest = Neighbours(torch.tensor([[0.9] + [0.5] * 30 + [0.0] * 9]), truth, 35)
    np.testing.assert_allclose(nearest.closeness(0.02), [[0.9, 0.5 + 0.02 * np.log(30), 0]], atol=1e-4)
