"""How both tasks are scored. Each function takes (questions, labels) arrays."""

import numpy as np

from models.metrics import ranking_metrics


def best_first(scores: np.ndarray) -> np.ndarray:
    """Label numbers by falling score. Ties go to the commoner label, never to the true one."""
    return np.argsort(-scores, axis=-1, kind="stable")


def micro_f1(assigned: np.ndarray, truth: np.ndarray) -> float:
    return float(2 * (assigned & truth).sum() / max(1, assigned.sum() + truth.sum()))


def category_metrics(scores: np.ndarray, assigned: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Macro-F1 is over the categories that are true or assigned at least once."""
    both, either = (assigned & truth).sum(0), assigned.sum(0) + truth.sum(0)
    return {
        "exact_match": float((assigned == truth).all(1).mean()),
        "micro_f1": micro_f1(assigned, truth),
        "macro_f1": float(np.mean(2 * both[either > 0] / either[either > 0])),
        "top1": float(truth[np.arange(len(truth)), scores.argmax(1)].mean()),
    }


def expert_metrics(scores: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """By the rank of the first true answerer. Every question must have one."""
    ranks = np.take_along_axis(truth, best_first(scores), 1).argmax(1) + 1
    return ranking_metrics(ranks, ks=(1, 3, 5, 10))
