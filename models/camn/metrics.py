"""The paper's metrics. They count the posts that mention a candidate whom the author had mentioned before."""

from dataclasses import dataclass

import numpy as np

from models.camn.candidates import Candidates
from models.metrics import Ratio, Ratios, ranking_ratios

TOP = 5  # the paper's Figure 3 recommends 1 to 5 users
CUTOFFS = range(1, TOP + 1)


def best_first(candidates: Candidates, scores: np.ndarray) -> np.ndarray:
    """The pairs in ranked order within each query. Ties go to the user whom the author mentions more."""
    return np.lexsort((-scores, candidates.queries))


@dataclass
class Hits:
    """Where a ranking put each query's true users."""

    first_rank: np.ndarray  # of a true user, from 1; infinity if none is a candidate
    in_top: np.ndarray  # (queries, TOP): column k - 1 has the number of true users among the best k

    @classmethod
    def of(cls, candidates: Candidates, truth: np.ndarray, scores: np.ndarray) -> "Hits":
        is_true = truth[best_first(candidates, scores)]
        queries = candidates.queries[is_true]
        ranks = candidates.places[is_true] + 1
        count = len(candidates.lengths)
        first_rank = np.full(count, np.inf)
        np.minimum.at(first_rank, queries, ranks)
        in_top = [np.bincount(queries[ranks <= k], minlength=count) for k in CUTOFFS]
        return cls(first_rank, np.stack(in_top, axis=1))

    @classmethod
    def join(cls, parts: list["Hits"]) -> "Hits":
        first_rank = np.concatenate([part.first_rank for part in parts])
        return cls(first_rank, np.concatenate([part.in_top for part in parts]))


def mention_ratios(hits: Hits, mention_counts: np.ndarray, is_counted: np.ndarray) -> Ratios:
    """Every metric, from each post's hits, its number of mentions, and whether it is counted."""
    ratios: Ratios = {}
    if is_counted.any():
        found = {k: hits.in_top[:, k - 1] * is_counted for k in CUTOFFS}
        ratios |= {f"precision@{k}": Ratio(found[k], k * is_counted) for k in CUTOFFS}
        ratios |= {f"recall@{k}": Ratio(found[k], mention_counts * is_counted) for k in CUTOFFS}
        ratios |= {f"f@{k}": Ratio(2 * found[k], (k + mention_counts) * is_counted) for k in CUTOFFS}
        ratios |= ranking_ratios(hits.first_rank, is_counted, (3, 5))
    every_post = np.ones(len(is_counted), bool)
    ratios["coverage"] = Ratio(is_counted, every_post)
    ratios["precision@1 of all"] = Ratio(hits.first_rank == 1, every_post)
    return ratios
