import numpy as np
import pytest
from sklearn.metrics import f1_score

from models.cqa.config import CqaConfig
from models.cqa.labels import CATEGORIES, EXPERTS, Labels, choose_tasks
from models.cqa.metrics import category_ratios, expert_metrics
from stores.errors import InputError
from stores.tables import read_table


def table(**columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return read_table("questions", [{"question_id": str(i), "text": "x", **row} for i, row in enumerate(rows)])


def test_parents_are_implied_and_rare_categories_fold_into_them():
    questions = table(categories=[["A > B"], ["A > B"], ["a > b > C"], ["A > D"], ["E"]])
    labels = Labels.choose(CATEGORIES, questions, CqaConfig())
    assert (labels.names, labels.counts, labels.alone) == (["A", "A > B"], [4, 3], [1, 3])
    assert labels.matrix(questions).astype(int).tolist() == [[1, 1], [1, 1], [1, 1], [1, 0], [0, 0]]


@pytest.mark.parametrize(("count", "kept"), [(400, True), (4000, False)])
def test_cut_offs_scale_with_the_table(count, kept):
    values = [["rare"]] * 5 + [["common"]] * (count - 5)
    questions = table(categories=values, answerers=values)
    for task in (CATEGORIES, EXPERTS):
        assert ("rare" in Labels.choose(task, questions, CqaConfig()).names) == kept


def test_the_expert_cut_off_stops_at_the_papers():
    questions = table(answerers=[["in"]] * 51 + [["out"]] * 50 + [[f"u{i}" for i in range(300)]] * 100)
    names = Labels.choose(EXPERTS, questions, CqaConfig()).names
    assert "in" in names
    assert "out" not in names


def test_answering_ones_own_question_makes_no_expert():
    questions = table(author=["me"] * 5, answerers=[["me", "you"]] * 5)
    assert Labels.choose(EXPERTS, questions, CqaConfig()).names == ["you"]


def test_a_parent_that_never_stands_alone_brings_its_best_child():
    labels = Labels(CATEGORIES, ["A", "A > B", "A > C", "D", "D > E"], [10, 5, 5, 10, 2], [0, 5, 5, 8, 2])
    scores = labels.raise_parents(np.array([[0.9, 0.1, 0.3, 0, 0], [0, 0, 0, 0.2, 0.1], [0, 0, 0, 0.1, 0.8]]))
    assert labels.assign(scores, 0.5).astype(int).tolist() == [[1, 0, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 1]]


def test_too_few_labels_are_explained():
    with pytest.raises(InputError, match="No training question has categories or answerers"):
        choose_tasks(table(title=["x"] * 9), CqaConfig())
    with pytest.raises(InputError, match="common enough"):
        choose_tasks(table(categories=[[str(i)] for i in range(9)]), CqaConfig())


def test_f1_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    scores, truth = rng.random((50, 6)), rng.random((50, 6)) < 0.3
    found, scored = category_ratios(scores, scores > 0.5, truth), truth.any(1)
    for average in ("micro", "macro"):
        expected = f1_score(truth[scored], scores[scored] > 0.5, average=average)
        assert float(found[f"{average}_f1"]) == pytest.approx(expected)


def test_mrr_takes_the_first_true_answerer_and_ties_do_not_flatter():
    scores = np.array([[0.1, 0.9, 0.5], [0.5, 0.5, 0.5]])
    found = expert_metrics(scores, np.array([[True, False, True], [False, False, True]]))
    assert found["mrr"] == pytest.approx((1 / 2 + 1 / 3) / 2)
    assert (found["hits@1"], found["hits@3"]) == (0, 1)
