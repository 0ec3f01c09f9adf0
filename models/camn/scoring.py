"""The paper's metrics, on the posts that mention someone whom the author had mentioned before."""

import numpy as np

from models.camn.history import Candidates
from models.metrics import Ratio, Ratios, ranking_ratios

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


def mention_ratios(first: np.ndarray, within: np.ndarray, true: np.ndarray, counted: np.ndarray) -> Ratios:
    """`true` is each post's number of mentions, and `counted` whether one is among its author's own candidates."""
    ratios: Ratios = {}
    if counted.any():
        found = {k: within[:, k - 1] * counted for k in range(1, TOP + 1)}
        ratios |= {f"precision@{k}": Ratio(found[k], k * counted) for k in found}
        ratios |= {f"recall@{k}": Ratio(found[k], true * counted) for k in found}
        ratios |= {f"f@{k}": Ratio(2 * found[k], (k + true) * counted) for k in found}
        ratios |= ranking_ratios(first, counted, (3, 5))
    everyone = np.ones(len(first), bool)
    return ratios | {"coverage": Ratio(counted, everyone), "precision@1 of all": Ratio(first == 1, everyone)}
