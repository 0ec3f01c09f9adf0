"""Ridge regression for many labels at once, on dense or sparse features.

It solves (X'X + penalty I) W = X'Y by conjugate gradients, for all labels together. scikit-learn solves a sparse
problem one label at a time, which `benchmarks/cqa_ridge.py` shows to be several times slower.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import sparse

from models.text.tfidf import product

Matrix: TypeAlias = np.ndarray | sparse.csr_matrix
Multiply: TypeAlias = Callable[[np.ndarray], np.ndarray]
MAX_STEPS = 40
USUAL_STEPS = 16
TOLERANCE = 0.01  # the solver stops when the residual has shrunk to this share of its first length
MIN_VARIANCE = 1e-5  # below it the rows are identical, and their rounding errors must not be fitted
TINY = 1e-20  # avoids 0 / 0 for a label that is already solved
LABELS_AT_ONCE = 128  # bounds the working memory


def fit_ridge(features: Matrix, targets: np.ndarray, penalties: Sequence[float]) -> np.ndarray:
    """Weights of shape (penalties, features + 1, labels). The last row of each is the unpenalised intercept.

    A penalty is relative to the features' total variance, so it means the same for any kind of feature.
    """
    rows, labels = targets.shape
    weights = np.zeros((len(penalties), features.shape[1] + 1, labels), dtype=np.float32)
    if not rows:
        return weights
    slopes = weights[:, :-1]
    intercepts = weights[:, -1]

    if isinstance(features, sparse.csr_matrix):
        values = features.data
        transposed = features.T.tocsr()
    else:
        values = features
        transposed = features.T
    mean = np.asarray(features.mean(0), dtype=np.float32).ravel()
    variance = np.square(values).sum() / rows - mean @ mean
    times_gram = _gram_product(features, transposed, mean, labels)

    for start in range(0, labels, LABELS_AT_ONCE):
        part = slice(start, start + LABELS_AT_ONCE)
        part_targets = targets[:, part].astype(np.float32)
        target_means = part_targets.mean(0)
        if variance > MIN_VARIANCE:
            right_side = product(transposed, part_targets - target_means)
            for number, penalty in enumerate(penalties):
                slopes[number, :, part] = _conjugate_gradients(times_gram, np.float32(penalty * variance), right_side)
        intercepts[:, part] = target_means - mean @ slopes[:, :, part]
    return weights


def predict_ridge(features: Matrix, weights: np.ndarray) -> list[np.ndarray]:
    """The (rows, labels) predictions for each penalty of `fit_ridge`."""
    return [features @ one_penalty[:-1] + one_penalty[-1] for one_penalty in weights]


def _gram_product(features: Matrix, transposed: Matrix, mean: np.ndarray, labels: int) -> Multiply:
    """A function that multiplies by X'X, where X is the centred features."""
    rows, width = features.shape
    # Forming X'X once is quicker than going through X at every step only if X is dense and narrow.
    if isinstance(features, np.ndarray) and width <= min(rows, 4 * USUAL_STEPS * labels):
        centred = features - mean
        gram = centred.T @ centred
        return lambda direction: gram @ direction

    def through_features(direction: np.ndarray) -> np.ndarray:
        outputs = product(features, direction)
        return product(transposed, outputs - outputs.mean(0))

    return through_features


def _conjugate_gradients(times_gram: Multiply, penalty: np.float32, right_side: np.ndarray) -> np.ndarray:
    """Solve (X'X + penalty I) W = right_side. Each column takes steps of its own size."""
    solution = np.zeros_like(right_side)
    residual = right_side.copy()
    direction = right_side.copy()
    squared_error = _column_dots(residual, residual)
    small_enough = TOLERANCE**2 * squared_error
    for _ in range(MAX_STEPS):
        if (squared_error <= small_enough).all():
            break
        change = times_gram(direction)
        change += penalty * direction
        step = squared_error / (_column_dots(direction, change) + TINY)
        solution += step * direction
        residual -= step * change
        previous_error = squared_error
        squared_error = _column_dots(residual, residual)
        direction *= squared_error / (previous_error + TINY)
        direction += residual
    return solution


def _column_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("fl,fl->l", a, b)
