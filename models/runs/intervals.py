"""Bootstrap intervals for each metric, and for its difference from the best baseline."""

import dataclasses

import numpy as np

from models.metrics import Ratios
from models.runs.results import MODEL, Evaluation

SAMPLES = 1000
PERCENTILES = (2.5, 97.5)
CELLS_AT_ONCE = 4_000_000  # samples times rows; bounds the memory

Samples = dict[tuple[str, str], np.ndarray]  # (the model or a baseline, metric) -> its value in each sample


def with_intervals(evaluation: Evaluation) -> Evaluation:
    """The model and the baselines are scored on the same resampled rows, so their difference is paired."""
    rng = np.random.default_rng(0)
    folds = [_resample(fold, rng) for fold in evaluation.ratios if fold]

    def samples(scorer: str, metric: str) -> np.ndarray:
        values = np.array([fold[scorer, metric] for fold in folds if (scorer, metric) in fold])
        with np.errstate(invalid="ignore"):  # a sample of few rows can have none that this metric counts
            return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)

    intervals, differences = {}, {}
    for metric, value in evaluation.metrics.items():
        own = samples(MODEL, metric)
        intervals[metric] = _interval(own)
        others = {name: scores[metric] for name, scores in evaluation.baselines.items() if metric in scores}
        if others:
            best = max(others, key=others.__getitem__)
            interval = _interval(own - samples(best, metric))
            differences[metric] = {"baseline": best, "difference": value - others[best], "interval": interval}
    return dataclasses.replace(evaluation, intervals=intervals, differences=differences)


def _resample(fold: dict[str, Ratios], rng: np.random.Generator) -> Samples:
    ratios = {(scorer, metric): ratio for scorer in fold for metric, ratio in fold[scorer].items()}
    if not ratios:
        return {}
    (rows,) = {len(ratio) for ratio in ratios.values()}
    found = {key: np.empty(SAMPLES) for key in ratios}
    step = max(1, CELLS_AT_ONCE // rows)
    for start in range(0, SAMPLES, step):
        count = min(step, SAMPLES - start)
        weights = _times_drawn(count, rows, rng)
        for key, ratio in ratios.items():
            found[key][start : start + count] = ratio.weighted(weights)
    return found


def _times_drawn(samples: int, rows: int, rng: np.random.Generator) -> np.ndarray:
    """(samples, rows): how often each row is drawn when a sample takes `rows` rows with replacement."""
    drawn = rng.integers(rows, size=(samples, rows))
    cells = drawn + rows * np.arange(samples)[:, None]  # so that one bincount serves all the samples
    return np.bincount(cells.ravel(), minlength=samples * rows).reshape(samples, rows).astype(float)


def _interval(samples: np.ndarray) -> list[float]:
    return np.percentile(samples[np.isfinite(samples)], PERCENTILES).tolist()
