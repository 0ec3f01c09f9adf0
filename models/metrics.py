"""Ranking metrics."""

from collections.abc import Sequence

import numpy as np


def ranking_metrics(ranks: np.ndarray, ks: Sequence[int] = (1, 3, 5)) -> dict[str, float]:
    """Mean reciprocal rank, and the share of rankings with a hit in the first k."""
    if not len(ranks):
        return {}
    return {"mrr": float(np.mean(1 / ranks))} | {f"hits@{k}": float(np.mean(ranks <= k)) for k in ks}
