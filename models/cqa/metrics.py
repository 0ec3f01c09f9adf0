"""The metrics of both tasks. `scores`, `assigned` and `truth` are (questions, labels) arrays."""

from collections.abc import Sequence

import numpy as np

from models.cqa.labels import Labels
from models.metrics import Ratio, Ratios, ranking_ratios, values_of

COUNTS = ("true", "assigned", "right")  # how many questions have a category, were assigned it, and both
HITS_AT = (1, 3, 5, 10)
THRESHOLDS = np.arange(0.1, 0.625, 0.025)


def best_first(scores: np.ndarray) -> np.ndarray:
    """Label numbers by falling score. Ties go to the commoner label, never to the true one."""
    return np.argsort(-scores, axis=-1, kind="stable")


def micro_f1(assigned: np.ndarray, truth: np.ndarray) -> float:
    return float(2 * (assigned & truth).sum() / max(1, assigned.sum() + truth.sum()))


def best_threshold(categories: Labels, scores: np.ndarray, truth: np.ndarray) -> float:
    """The threshold with the best micro-F1. Of several that are as good, it is the one nearest to a half."""

    def merit(threshold: float) -> tuple[float, float]:
        return micro_f1(categories.assign(scores, threshold), truth), -abs(threshold - 0.5)

    return round(float(max(THRESHOLDS, key=merit)), 3)


def category_ratios(scores: np.ndarray, assigned: np.ndarray, truth: np.ndarray) -> Ratios:
    """The metrics over the questions that have a true category.

    Macro-F1 averages over the categories that are true or assigned at least once.
    """
    scored = np.any(truth, axis=1)
    assigned = assigned & scored[:, None]
    # F1 = 2 * right / (assigned + true)
    twice_right = 2 * (assigned & truth).astype(np.int8)
    assigned_plus_true = assigned.astype(np.int8) + truth
    best_is_true = truth[np.arange(len(truth)), scores.argmax(1)]
    return {
        "exact_match": Ratio.mean((assigned == truth).all(1), scored),
        "micro_f1": Ratio(twice_right.sum(1), assigned_plus_true.sum(1)),
        "macro_f1": Ratio(twice_right, assigned_plus_true),
        "top1": Ratio.mean(best_is_true, scored),
    }


def expert_ratios(scores: np.ndarray, truth: np.ndarray) -> Ratios:
    """The metrics of the first true answerer's rank, over the questions that have one."""
    ranked_truth = np.take_along_axis(truth, best_first(scores), 1)
    ranks = ranked_truth.argmax(1) + 1
    return ranking_ratios(ranks, np.any(truth, axis=1), HITS_AT)


def expert_metrics(scores: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    return values_of(expert_ratios(scores, truth))


def by_category(names: Sequence[str], assigned: np.ndarray, truth: np.ndarray) -> dict[str, dict[str, float]]:
    """The counts, precision, recall and F1 of each category."""
    counts = np.stack([truth.sum(0), assigned.sum(0), (assigned & truth).sum(0)], axis=1)
    return {name: _category_results(*row) for name, row in zip(names, counts.tolist(), strict=True)}


def pooled_by_category(folds: Sequence[dict[str, dict[str, float]]]) -> dict[str, dict[str, float]]:
    """Add up each category's `by_category` results over the folds that kept it."""
    totals: dict[str, np.ndarray] = {}
    for fold in folds:
        for name, results in fold.items():
            totals[name] = totals.get(name, 0) + np.array([results[count] for count in COUNTS])
    return {name: _category_results(*counts.tolist()) for name, counts in totals.items()}


def _category_results(true: int, assigned: int, right: int) -> dict[str, float]:
    """A measure whose denominator is 0 is left out."""
    denominators = {"precision": assigned, "recall": true, "f1": (assigned + true) / 2}
    measures = {name: right / denominator for name, denominator in denominators.items() if denominator}
    return {"true": true, "assigned": assigned, "right": right} | measures
