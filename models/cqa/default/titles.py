"""A second step for categories, which corrects the network's logits by SigLIP's embedding of the title.

SigLIP learned from captions, so it knows far more products and objects by name than the sentence encoder does. It is
also much slower, so it reads only the titles of questions that have a picture.

Shapes: Q questions, L labels, C channels of SigLIP.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.cqa.default.ridge import fit_ridge, predict_ridge

MIN_TITLES = 200  # to learn from; with fewer, the run has no second step
FOLDS = 5


@dataclass
class TitleCorrection:
    """A logistic regression on the network's logit, on probes of the title, and on the title's match with the name.

    All labels share its weights. A run saves its fields as they are.
    """

    mean_title: np.ndarray  # (C,)
    prompts: np.ndarray  # (prompts, C, L): the embeddings of the categories' names
    probes: np.ndarray  # from `fit_ridge`
    weights: np.ndarray  # one for each of `_inputs`
    bias: np.ndarray  # (1,)

    @classmethod
    def fit(
        cls, titles: np.ndarray, logits: np.ndarray, truth: np.ndarray, prompts: np.ndarray, penalties: Sequence[float]
    ) -> tuple["TitleCorrection", np.ndarray]:
        """A correction fitted to these (Q, C) titles and (Q, L) logits, and their own corrected logits."""
        from sklearn.linear_model import LogisticRegression  # slow to import, and not needed to predict

        mean_title = titles.mean(0)
        titles = titles - mean_title
        inputs = _inputs(logits, _out_of_fold_scores(titles, truth, penalties), titles @ prompts)
        pairs = inputs.reshape(truth.size, -1)
        deviations = pairs.std(0) + 1e-4
        regression = LogisticRegression(solver="newton-cholesky").fit((pairs / deviations).astype(float), truth.ravel())
        correction = cls(
            mean_title,
            np.ascontiguousarray(prompts),
            probes=fit_ridge(titles, truth, penalties),
            weights=(regression.coef_[0] / deviations).astype(np.float32),
            bias=regression.intercept_.astype(np.float32),
        )
        return correction, inputs @ correction.weights + correction.bias

    def corrected(self, titles: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """New (Q, L) logits."""
        titles = titles - self.mean_title
        probe_scores = np.stack(predict_ridge(titles, self.probes))
        return _inputs(logits, probe_scores, titles @ self.prompts) @ self.weights + self.bias


def _out_of_fold_scores(titles: np.ndarray, truth: np.ndarray, penalties: Sequence[float]) -> np.ndarray:
    """(penalties, Q, L): each title's scores from probes that never saw its labels."""
    scores = np.zeros((len(penalties), *truth.shape), np.float32)
    folds = np.arange(len(titles)) % FOLDS
    for fold in range(FOLDS):
        is_held_out = folds == fold
        probes = fit_ridge(titles[~is_held_out], truth[~is_held_out], penalties)
        scores[:, is_held_out] = predict_ridge(titles[is_held_out], probes)
    return scores


def _inputs(logits: np.ndarray, probe_scores: np.ndarray, name_matches: np.ndarray) -> np.ndarray:
    """(Q, L, inputs): each value, then how far it lies below the highest value among the question's labels."""
    values = np.stack([logits, *probe_scores, *name_matches], axis=2)
    return np.concatenate([values, values - values.max(1, keepdims=True)], axis=2)
