"""Every score is the probability that the thing is true, whichever network gave it."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, logit, softmax

from models import load, train
from models.runs.calibration import Calibration
from models.runs.predictions import UNLISTED, Predictions, reliability
from models.training.calibrate import HeldOutPredictions
from stores.errors import Pool5Error
from stores.tables import import_table, write_rows
from tests.models.cqa.builders import SMALL, without

TOPICS = ["tax", "farm", "navy"]
NETWORK = {"dimension": 8, "hops": 1, "words": 3, "epochs": 2, "precision": "float32"}


def ranking(scores, is_true):
    labels = np.tile(np.array([f"u{place}" for place in range(scores.shape[1])], object), (len(scores), 1))
    truth = [row[marks].tolist() for row, marks in zip(labels, is_true, strict=True)]
    return Predictions("task", [{}] * len(scores), labels, scores, labels[:, :2].tolist(), truth)


def fit(model, rows, folder, **settings):
    return load(train(model, rows, out=folder, settings=settings, device="cpu", progress=False).folder)


@pytest.mark.parametrize(("slope", "bias"), [(3, 0), (1, 2), (0.4, -1)])
def test_distorted_scores_become_the_true_probabilities(slope, bias):
    rng = np.random.default_rng(0)
    true = np.sort(rng.uniform(0.02, 0.9, (3000, 3)))[:, ::-1]
    part = ranking(expit(slope * logit(true) + bias), rng.random(true.shape) < true)
    assert np.abs(Calibration.fit([part]).probabilities("task", part.scores) - true).mean() < 0.02


def test_exclusive_labels_sum_to_one_and_an_unseen_label_stays_impossible():
    rng = np.random.default_rng(0)
    true = np.pad(rng.dirichlet([2, 5], 2000), ((0, 0), (0, 1)))
    scores = np.pad(softmax(2 * np.log(true[:, :2]) + [1, 0], axis=1), ((0, 0), (0, 1)))
    happened = np.eye(3, dtype=bool)[[*(rng.random(1999) > true[1:, 0]).astype(int), 2]]
    part = ranking(np.roll(scores, -1, axis=0), happened)
    part.exclusive = True
    found = Calibration.fit([part]).probabilities("task", scores, exclusive=True)
    assert np.abs(found - true).mean() < 0.02 and not found[:, 2].any()
    np.testing.assert_allclose(found.sum(1), 1)


@pytest.mark.parametrize("seed", range(5))
def test_a_ranking_keeps_its_order_even_where_the_scores_mislead(seed):
    rng = np.random.default_rng(seed)
    scores = np.sort(rng.random((200, 4)))[:, ::-1].copy()
    scores[::3, -1] = UNLISTED
    part = ranking(scores, rng.random(scores.shape) > scores)
    part.cues = rng.normal(size=(200, 2))
    (found,) = Calibration.fit([part]).applied([part])
    assert (np.diff(found.scores) < 0).all() and (found.listed == part.listed).all()


def test_a_score_that_is_not_a_number_is_never_given():
    with pytest.raises(Pool5Error, match="not a number"):
        Calibration().probabilities("task", np.array([[0.5, np.nan]]))


def test_reliability_by_hand():
    scores = np.array([[0.95, 0.15, 0.1], [1.0, UNLISTED, UNLISTED]])
    found = reliability([ranking(scores, np.array([[True, False, True], [False] * 3]))])["task"]
    best = {"count": 2, "stated": 0.975, "true": 0.5}
    assert found["best"] == best | {"bins": [best]}
    assert found["all predicted"]["bins"] == [{"count": 1, "stated": 0.15, "true": 0}, best]


@pytest.mark.parametrize("validated", [True, False])
def test_no_test_row_calibrates_its_own_score(validated):
    def stated(first_is_true):
        parts = [ranking(np.full((50, 1), 0.9), np.full((50, 1), true)) for true in (first_is_true, False, False)]
        held_out = HeldOutPredictions([parts[2:] * validated] * 2, [parts[:1], parts[1:2]], by_time=False)
        return held_out.calibrated_tests()[0][0].scores[0, 0]

    assert stated(True) == stated(False) < 0.1


def posts(count, start=0):
    """A known user is mentioned in 3 posts in 5, and someone new in the others."""
    return [
        {"post_id": i, "author": f"a{i % 2}", "text": f"our {TOPICS[i % 3]} bill"}
        | {"mentions": [f"u{i % 3}" if i % 5 < 3 else f"new{i}"], "created_at": hours(i)}
        for i in range(start, start + count)
    ]


def hours(count):
    return (datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=count)).isoformat()


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": "none"},
        {"variant": "nb"},
        {"variant": "lstm-cnn", "refit": False},
        {"variant": "nb", "preset": "paper", "split": "time"},
    ],
)
def test_camn_counts_the_chance_that_the_user_is_no_candidate(tmp_path, settings):
    run, later = fit("camn", posts(600), tmp_path, **NETWORK, max_candidates=6, **settings), posts(60, start=600)
    rows = run.predict(later)
    right = np.mean([row["users"][0] in post["mentions"] for row, post in zip(rows, later, strict=True)])
    stated = np.mean([row["scores"][0] for row in rows])
    assert stated == pytest.approx(right, abs=0.05) and right <= 0.6
    assert run.evaluate(later).reliability["users"]["best"]["stated"] == pytest.approx(stated, abs=1e-5)


def test_camn_is_less_sure_of_an_author_who_keeps_mentioning_new_people(tmp_path):
    rows = [
        post | {"mentions": [f"u{i % 3}" if i % 2 or i % 10 == 0 else f"new{i}"]} for i, post in enumerate(posts(900))
    ]
    fickle, steady = fit("camn", rows, tmp_path, variant="nb").predict(posts(2, start=900))
    assert fickle["scores"][0] < 0.3 and steady["scores"][0] > 0.8  # they are right 1 time in 5, and always


def questions(count, is_answered, start=0):
    return [
        {"question_id": i, "text": f"about {TOPICS[i % 3]}", "created_at": hours(i)}
        | {"answerers": [f"u{i % 3}"] if is_answered(i) else [f"passer-by{i}"] * (i % 2)}
        | {"categories": [TOPICS[i % 3] if i % 4 else f"rare{i}"]}
        for i in range(start, start + count)
    ]


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (600, {"encoder": "none", "epochs": 2}),
        (600, SMALL | {"variant": "text-only", "epochs": 2}),
        (3000, {"variant": "random"}),  # enough for its luck to even out
    ],
)
def test_cqa_counts_unanswered_questions_and_dropped_categories(tmp_path, count, settings):
    run = fit("cqa", questions(count, lambda i: i % 5 < 2), tmp_path, split="time", validation_share=0.3, **settings)
    later = questions(count // 2, lambda i: i % 5 < 2, start=count)
    rows = run.predict(later)
    for names, scores, truth in (
        ("experts", "expert_scores", "answerers"),
        ("categories", "category_scores", "categories"),
    ):
        best = [
            (row[scores][0], row[names][0] in asked[truth])
            for row, asked in zip(rows, later, strict=True)
            if row[names]
        ]
        stated, right = np.mean(best, axis=0)
        assert stated == pytest.approx(right, abs=0.05) and right < 0.8


def test_questions_imported_without_answerers_do_not_count_as_unanswered(tmp_path):
    write_rows(questions(100, lambda i: True), tmp_path / "answered.jsonl")
    write_rows(without(questions(100, bool, start=100), "answerers"), tmp_path / "unknown.jsonl")
    for name in ("answered", "unknown"):
        import_table("questions", tmp_path / f"{name}.jsonl", store=tmp_path / "store")
    settings = {"encoder": "none", "epochs": 2, "tasks": "experts", "split": "random"}
    run = train("cqa", store=tmp_path / "store", out=tmp_path / "run", settings=settings, device="cpu", progress=False)
    assert run.predict([{"question_id": "now", "text": "about tax"}])[0]["expert_scores"][0] > 0.9


def test_the_refit_knows_that_the_experts_have_left(tmp_path):
    run = fit("cqa", questions(600, lambda i: i < 540), tmp_path, encoder="none", epochs=2, tasks="experts")
    earlier, now = run.predict([*questions(1, bool, start=400), {"question_id": "now", "text": "about tax"}])
    assert earlier["expert_scores"][0] > 0.9 and now["expert_scores"][0] < 0.1


@pytest.mark.parametrize("settings", [{}, {"folds": 3}, {"refit": False}, {"validation_share": 0, "refit": False}])
def test_possession_decides_in_balance_and_states_real_proportions(tmp_path, settings):
    serials = np.random.default_rng(0).permutation(600)
    rows = [
        {"post_id": i, "text": f"I {'love' if i % 2 else 'see'} the bike {serials[i] // 30} x{serials[i] % 30}"}
        | {"possessee": "bike", "existence": "yes" if i % 6 == 1 else "never"}
        for i in range(600)
    ]
    run = fit("possession", rows, tmp_path, variant="logistic", **settings)
    (row,) = run.predict([{"post_id": "new", "text": "I love the bike", "possessee": "bike"}])
    assert row["existence"] == "yes" and row["prob_existence_yes"] < 0.5
    tested = run.metrics["test"]["reliability"]["existence"]["yes"]
    assert tested["stated"] == pytest.approx(tested["true"], abs=0.05)
    assert any("may overstate" in note for note in run.metrics["test"]["notes"]) == ("validation_share" in settings)


@pytest.mark.parametrize("model", ["camn", "cqa"])
def test_the_saved_test_predictions_are_what_predict_gives(tmp_path, model):
    rows = posts(100) if model == "camn" else questions(100, lambda i: i % 2)
    settings = {"variant": "nb"} if model == "camn" else {"encoder": "none", "epochs": 1, "tasks": "experts"}
    names, scores, truth = (
        ("users", "scores", "mentions") if model == "camn" else ("experts", "expert_scores", "answerers")
    )
    run = fit(model, rows, tmp_path, refit=False, **settings)
    saved = {next(iter(row.values())): row for row in pq.read_table(tmp_path / "test_predictions.parquet").to_pylist()}
    assert sorted(saved) == [str(number) for number in range(90, 100)]
    for number, row in enumerate(run.predict(rows[90:]), 90):
        kept = saved[str(number)]
        assert (kept["predicted"], kept["labels"][:5], kept["truth"]) == (row[names], row[names], rows[number][truth])
        assert kept["scores"][:5] == pytest.approx(row[scores], abs=1e-4)
