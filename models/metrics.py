"""Metrics as sums over rows, so that the rows can be resampled, and the ranking metrics in that form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass
class Ratio:
    """A metric: numerators summed over the rows, divided by denominators summed over the rows.

    With a column for each label, it is the mean of the columns' ratios: a macro average.
    """

    numerators: np.ndarray  # (rows,) or (rows, labels)
    denominators: np.ndarray
    empty: float = np.nan  # the ratio of a column whose denominator is 0; NaN leaves it out of the mean

    @classmethod
    def mean(cls, values: np.ndarray, among: np.ndarray) -> "Ratio":
        """The mean of the values in the rows that `among` marks."""
        return cls(values * among, among)

    def __len__(self) -> int:
        return len(self.numerators)

    def __float__(self) -> float:
        return float(self.weighted(np.ones((1, len(self))))[0])

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        """The metric for each of (samples, rows) weights, which say how often a row counts. NaN if none does."""
        above = (weights @ self.numerators).reshape(len(weights), -1)
        below = (weights @ self.denominators).reshape(len(weights), -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(below > 0, above / below, self.empty)
            return np.nansum(ratios, axis=1) / np.isfinite(ratios).sum(axis=1)


Ratios = dict[str, Ratio]  # by the metric's name


def values_of(ratios: Ratios) -> dict[str, float]:
    return {name: float(ratio) for name, ratio in ratios.items()}


def ranking_ratios(ranks: np.ndarray, among: np.ndarray, ks: Sequence[int]) -> Ratios:
    """Mean reciprocal rank, and the share of rankings with a hit in the first k."""
    return {"mrr": Ratio.mean(1 / ranks, among)} | {f"hits@{k}": Ratio.mean(ranks <= k, among) for k in ks}
