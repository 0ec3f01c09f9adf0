"""Ranking metrics."""

from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np


def first_hit_ranks(rankings: Iterable[Iterable[Hashable]], truths: Iterable[Collection[Hashable]]) -> np.ndarray:
    """The position, from 1, of the first true item in each ranking; infinity if there is none."""
    return np.array(
        [
            next((rank for rank, item in enumerate(ranking, 1) if item in truth), np.inf)
            for ranking, truth in zip(rankings, truths, strict=True)
        ],
        dtype=np.float64,
    )


def ranking_metrics(ranks: np.ndarray, ks: Sequence[int] = (1, 3, 5)) -> dict[str, float]:
    """Mean reciprocal rank, and the share of rankings with a hit in the first k."""
    if not len(ranks):
        return {}
    return {"mrr": float(np.mean(1 / ranks))} | {f"hits@{k}": float(np.mean(ranks <= k)) for k in ks}
