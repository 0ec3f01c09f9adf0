"""The paper's metrics, on the posts that mention someone whom the author had mentioned before."""

import numpy as np

from models.camn.history import Candidates
from models.metrics import ranking_metrics

TOP = 5  # the paper's Figure 3 recommends 1 to 5 users


def best_first(candidates: Candidates, scores: np.ndarray) -> np.ndarray:
    """The pairs in ranked order within each query. Ties go to the more frequent user."""
    return np.lexsort((-scores, candidates.queries))


def hits(candidates: Candidates, truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each query, the rank of its first true user (or infinity) and the true users within each top k."""
    places = np.flatnonzero(truth[best_first(candidates, scores)])
    queries = candidates.queries[places]
    ranks = places - candidates.starts[queries] + 1
    first = np.full(len(candidates.starts) - 1, np.inf)
    np.minimum.at(first, queries, ranks)
    within = [np.bincount(queries[ranks <= k], minlength=len(first)) for k in range(1, TOP + 1)]
    return first, np.stack(within, axis=1)


def mention_metrics(first: np.ndarray, within: np.ndarray, true: np.ndarray, counted: np.ndarray) -> dict[str, float]:
    """`true` is each post's number of mentions, and `counted` whether one is among its author's own candidates."""
    metrics: dict[str, float] = {}
    if counted.any():
        found = within[counted].sum(axis=0)
        precision, recall = found / (counted.sum() * np.arange(1, TOP + 1)), found / true[counted].sum()
        f_score = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
        for name, values in (("precision", precision), ("recall", recall), ("f", f_score)):
            metrics |= {f"{name}@{k}": float(value) for k, value in enumerate(values, 1)}
        metrics |= ranking_metrics(first[counted], (3, 5))
    return metrics | {"coverage": float(counted.mean()), "precision@1 of all": float(np.mean(first == 1))}
