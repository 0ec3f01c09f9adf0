"""Predictions beside the truth, in one form for all models: what calibration learns from, and what a run saves."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stores.files import atomic_path

PLACES = 10  # how much of each ranking is kept
BINS = 10  # of equal width, in the reliability plot
UNLISTED = -np.inf  # the score of a place that a short ranking leaves empty


@dataclass
class Predictions:
    """One task's predictions for some labelled rows.

    Either each row is a ranking, best first, of which any number may be true; or, if `exclusive`, each row has the
    same labels, and exactly one is true.
    """

    task: str
    keys: list[dict[str, Any]]  # the columns that name each row
    labels: np.ndarray  # (rows, places) names
    scores: np.ndarray  # (rows, places)
    predicted: list[list[str]]  # what `predict` answers
    truth: list[list[str]]  # also those that the model could not have named
    exclusive: bool = False
    cues: np.ndarray | None = None  # (rows, cues): what else tells how far a row's scores can be trusted

    @cached_property
    def listed(self) -> np.ndarray:
        return self.scores != UNLISTED

    @cached_property
    def is_true(self) -> np.ndarray:
        return self._among(self.truth)

    def series(self) -> dict[str, np.ndarray]:
        """The groups of scores that each get a line in the reliability plot, as (rows, places) masks."""
        if self.exclusive:
            names = self.labels[0] if self.labels.shape[1] > 2 else self.labels[0, :1]  # the other mirrors it
            return {name: self.labels == name for name in names}
        is_first = np.arange(self.scores.shape[1]) == 0
        return {"best": self.listed & is_first, "all predicted": self._among(self.predicted)}

    def _among(self, names: list[list[str]]) -> np.ndarray:
        """(rows, places): whether the label at each place is among that row's `names`."""
        marks = [[label in wanted for label in row] for row, wanted in zip(self.labels.tolist(), names, strict=True)]
        return np.array(marks, bool).reshape(self.scores.shape) & self.listed


def reliability(parts: Sequence[Predictions]) -> dict[str, dict[str, Any]]:
    """By task and series: the mean stated probability and the true rate, overall and in bins of the stated one."""
    blocks = defaultdict(list)  # by task and series: rows of a stated probability and whether it came true
    for part in parts:
        for name, marks in part.series().items():
            blocks[part.task, name].append(np.stack([part.scores[marks], part.is_true[marks]], axis=1))
    by_task: dict[str, dict[str, Any]] = {}
    for (task, name), own_blocks in blocks.items():
        pairs = np.concatenate(own_blocks)
        if not len(pairs):
            continue
        stated, _ = pairs.T
        bins = np.minimum(np.floor(stated * BINS), BINS - 1)
        binned = [_rates(pairs[bins == number]) for number in np.unique(bins)]
        by_task.setdefault(task, {})[name] = _rates(pairs) | {"bins": binned}
    return by_task


def write_predictions(path: Path, folds: Sequence[Sequence[Predictions]]) -> None:
    """A row for each tested row and task."""
    import pyarrow as pa  # not needed to show a run's results
    import pyarrow.parquet as pq

    rows = [row for number, parts in enumerate(folds, 1) for part in parts for row in _rows(part, number)]
    with atomic_path(path) as temporary:
        pq.write_table(pa.Table.from_pylist(rows), temporary, compression="zstd")


def _rates(pairs: np.ndarray) -> dict[str, Any]:
    stated, true = pairs.mean(axis=0).tolist()
    return {"count": len(pairs), "stated": stated, "true": true}


def _rows(part: Predictions, fold: int) -> list[dict[str, Any]]:
    return [
        {
            **part.keys[row],
            "fold": fold,
            "task": part.task,
            "predicted": part.predicted[row],
            "truth": part.truth[row],
            "labels": part.labels[row, listed].tolist(),
            "scores": part.scores[row, listed].round(6).tolist(),
        }
        for row, listed in enumerate(part.listed)
    ]
