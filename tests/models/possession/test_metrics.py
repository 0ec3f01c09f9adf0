import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_recall_fscore_support

from models.possession.labels import TASKS, UNLABELLED
from models.possession.metrics import FoldCounts, confusions, score
from models.runs.results import MODEL


def fold_counts(truth, predicted, trained=50):
    counted = confusions(
        {"existence": np.array(truth)}, {"existence": np.eye(3)[predicted]}, np.arange(len(truth)) // 2
    )
    return FoldCounts({MODEL: counted}, {task: np.full(len(labels), trained) for task, labels in TASKS.items()}, 10)


@pytest.mark.parametrize("seed", range(4))
def test_pooled_folds_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.integers(3, size=(2, 60)), rng.integers(2 + seed % 2, size=(2, 60))
    result = score([fold_counts(*fold) for fold in zip(truth, predicted, strict=True)])
    expected = precision_recall_fscore_support(truth.ravel(), predicted.ravel(), zero_division=0)
    for measure, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert [result.metrics[f"existence/{label}/{measure}"] for label in TASKS["existence"]] == pytest.approx(values)
        assert result.metrics[f"existence/macro/{measure}"] == pytest.approx(values.mean())
    folds = [f1_score(*fold, average="macro") for fold in zip(truth, predicted, strict=True)]
    assert result.spread["existence/macro/f1"] == pytest.approx(np.std(folds))


def test_a_rare_label_is_reported_and_not_scored():
    result = score(
        [fold_counts([0] * 10 + [1] * 10 + [2] * 3 + [UNLABELLED], [0] * 10 + [1] * 10 + [2] * 4, trained=4)]
    )
    assert not [name for name in result.metrics if "unk" in name or "/macro/" in name]
    assert result.metrics["existence/macro(yes+never)/f1"] == 1
    assert result.counts["existence/unk"] == 3
    to_score, to_trust, absent = result.notes
    assert to_score.endswith(": existence/unk (3).")
    assert "existence/yes (4)" in to_trust
    assert absent.endswith("type, before, during, after, interest.")
