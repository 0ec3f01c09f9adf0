"""From any network's scores to the probability that a thing is true, learned on held-out rows.

The outcomes are a task's exclusive labels, or for a place in a ranking "true" and "false". Each outcome's logit is a
weighted sum of its log score, of being first in the ranking, and of any cues that the model gives about the row.
The first two weights are never negative, so a ranking's order stands.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from models.runs.predictions import UNLISTED, Predictions
from stores.errors import Pool5Error

SCORE, ORDER = 0, 1  # the first two terms
TRUE = 0  # the first of the two outcomes of a place in a ranking
SMALLEST = 1e-6  # a lower score is raised to this, as float32 can hardly tell 1 - 1e-6 from 1
LEAST_SLOPE = 0.01
PENALTY = 2.0  # pulls the weights towards those that change no score, so that a few rows change little


@dataclass
class Calibration:
    """Turns scores into probabilities. A task that has no weights keeps its scores."""

    weights: dict[str, list[list[float]]] = field(default_factory=dict)  # by task: (terms, outcomes)

    @classmethod
    def fit(cls, parts: Iterable[Predictions]) -> "Calibration":
        by_task: dict[str, list[Predictions]] = {}
        for part in parts:
            if part.listed.any():
                by_task.setdefault(part.task, []).append(part)
        return cls({task: _fit(own).tolist() for task, own in by_task.items()})

    def probabilities(
        self, task: str, scores: np.ndarray, cues: np.ndarray | None = None, exclusive: bool = False
    ) -> np.ndarray:
        """Calibrate (rows, labels) scores from 0 to 1. Those that are UNLISTED stay so."""
        require_numbers(scores)
        if task not in self.weights or not scores.size:
            return scores
        outcomes = _outcomes(scores, cues, exclusive)
        probabilities = np.exp(outcomes.log_probabilities(np.array(self.weights[task])))
        if exclusive:
            return probabilities
        return np.where(scores == UNLISTED, UNLISTED, probabilities[..., TRUE])

    def applied(self, parts: Iterable[Predictions]) -> list[Predictions]:
        return [
            dataclasses.replace(part, scores=self.probabilities(part.task, part.scores, part.cues, part.exclusive))
            for part in parts
        ]


def require_numbers(scores: np.ndarray) -> None:
    if np.isnan(scores).any():
        raise Pool5Error(
            "The model gave a score that is not a number, so its weights or the store's features are damaged. "
            "Run `pool5 verify`, and restore the run from a copy or train a new one."
        )


class Outcomes(NamedTuple):
    """What calibration reads. The leading axes are the rows, and for a ranking its places."""

    terms: np.ndarray  # (..., terms, outcomes): the log score, the order, a one for the bias, then the row's cues
    possible: np.ndarray  # (..., outcomes): false for a label that training never saw

    def log_probabilities(self, weights: np.ndarray) -> np.ndarray:
        logits = np.einsum("...to,to->...o", self.terms, weights)
        return log_softmax(np.where(self.possible, logits, -np.inf), axis=-1)


def _outcomes(scores: np.ndarray, cues: np.ndarray | None, exclusive: bool) -> Outcomes:
    scores = scores.astype(float)
    if exclusive:
        order = np.zeros(scores.shape, bool)
        possible = scores > 0
    else:
        # A weak network's order can be right while its scores hardly differ.
        is_first = np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
        order = np.stack([is_first, ~is_first], axis=-1)
        scores = np.stack([scores, 1 - scores], axis=-1)
        possible = np.ones(scores.shape, bool)
    by_row = [] if cues is None else [np.expand_dims(cue, tuple(range(1, scores.ndim))) for cue in cues.T]
    terms = np.broadcast_arrays(np.log(scores.clip(SMALLEST, 1)), order, 1, *by_row)
    return Outcomes(np.stack(terms, axis=-2), possible)


def _fit(parts: Sequence[Predictions]) -> np.ndarray:
    """The weights that make the true outcomes likeliest."""
    from scipy.optimize import Bounds, minimize  # slow to import, and not needed to predict

    observations = [_observations(part) for part in parts]
    happened, terms, possible = (np.concatenate(arrays) for arrays in zip(*observations, strict=True))
    outcomes = Outcomes(terms, possible)
    unchanged = np.zeros(outcomes.terms.shape[1:])
    unchanged[SCORE] = 1
    least = np.full(unchanged.shape, -np.inf)
    least[SCORE] = LEAST_SLOPE
    least[ORDER] = 0

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(unchanged.shape)
        log_probabilities = outcomes.log_probabilities(weights)
        errors = np.exp(log_probabilities) - happened
        value = -log_probabilities[happened].sum() + PENALTY / 2 * np.square(weights - unchanged).sum()
        gradient = np.einsum("nto,no->to", outcomes.terms, errors)
        return value, (gradient + PENALTY * (weights - unchanged)).ravel()

    best = minimize(loss, unchanged.ravel(), jac=True, bounds=Bounds(least.ravel()))
    return best.x.reshape(unchanged.shape)


def _observations(part: Predictions) -> list[np.ndarray]:
    """Which outcome happened, then the fields of Outcomes, with a row for each thing that was scored."""
    outcomes = _outcomes(part.scores, part.cues, part.exclusive)
    if part.exclusive:
        happened = part.is_true
        kept = (happened & outcomes.possible).any(1)
    else:
        happened = np.stack([part.is_true, ~part.is_true], axis=-1)
        kept = part.listed
    return [values[kept] for values in (happened, *outcomes)]
