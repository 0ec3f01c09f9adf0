"""Turns a scorer's logits into each query's best users."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from models.camn.metrics import best_first
from models.camn.queries import Queries
from models.runs.predictions import UNLISTED


@dataclass
class Ranking:
    """Each query's best users, in order. A short list ends in empty names with the score UNLISTED."""

    users: np.ndarray  # (queries, places) names
    scores: np.ndarray  # (queries, places), before calibration

    @classmethod
    def of(
        cls, queries: Queries, logits: np.ndarray, places: int, to_scores: Callable[[np.ndarray], np.ndarray]
    ) -> "Ranking":
        """`to_scores` takes the logits of one query's candidates."""
        candidates = queries.candidates
        names = queries.view.history.users
        order = best_first(candidates, logits)
        shape = len(queries), min(places, candidates.lengths.max())
        users = np.full(shape, "", object)
        scores = np.full(shape, UNLISTED)
        for query in np.flatnonzero(candidates.lengths).tolist():
            pairs = order[candidates.pairs(query)]
            best = candidates.users[pairs[:places]]
            users[query, : len(best)] = [names[user] for user in best]
            scores[query, : len(best)] = to_scores(logits[pairs].astype(float))[:places]
        return cls(users, scores)

    def best(self, query: int, count: int) -> list[str]:
        return [user for user in self.users[query, :count].tolist() if user]
