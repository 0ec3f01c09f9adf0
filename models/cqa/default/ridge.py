"""Ridge regression for many labels at once, on dense or sparse features."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import sparse

from models.text.tfidf import product

Matrix: TypeAlias = np.ndarray | sparse.csr_matrix
Product: TypeAlias = Callable[[np.ndarray], np.ndarray]
MAX_STEPS, USUAL_STEPS = 40, 16
TOLERANCE = 0.01  # of the first residual's length
LABELS_AT_ONCE = 128  # bounds the working memory


def ridge(features: Matrix, targets: np.ndarray, penalties: Sequence[float]) -> np.ndarray:
    """Weights (penalties, features + 1, labels), the last row of each being the unpenalised intercept.

    A penalty is relative to the features' total variance, so it means the same for any kind.
    Conjugate gradients need only products with the features: time grows with their non-zeros.
    """
    weights = np.zeros((len(penalties), features.shape[1] + 1, targets.shape[1]), dtype=np.float32)
    if not len(targets):
        return weights
    is_sparse = isinstance(features, sparse.csr_matrix)
    mean = np.asarray(features.mean(0), dtype=np.float32).ravel()
    variance = np.square(features.data if is_sparse else features).sum() / len(targets) - mean @ mean
    transposed = features.T.tocsr() if isinstance(features, sparse.csr_matrix) else features.T
    scatter = _scatter(features, transposed, mean, targets.shape[1])
    for start in range(0, targets.shape[1], LABELS_AT_ONCE):
        part = slice(start, start + LABELS_AT_ONCE)
        wanted = targets[:, part].astype(np.float32)
        if variance > 1e-5:  # identical rows say nothing, and their rounding errors must not be fitted
            goal = product(transposed, wanted - wanted.mean(0))
            weights[:, :-1, part] = [_solve(scatter, goal, np.float32(penalty * variance)) for penalty in penalties]
        weights[:, -1, part] = wanted.mean(0) - mean @ weights[:, :-1, part]
    return weights


def predict(features: Matrix, weights: np.ndarray) -> np.ndarray:
    return features @ weights[:-1] + weights[-1]


def _scatter(features: Matrix, transposed: Matrix, mean: np.ndarray, labels: int) -> Product:
    """The product with X'X, for centred X. Where X is dense and narrow, X'X is quicker to form than to go through X."""
    rows, width = features.shape
    if isinstance(features, np.ndarray) and width <= min(rows, 4 * USUAL_STEPS * labels):
        centred = features - mean
        return (centred.T @ centred).__matmul__

    def through(direction: np.ndarray) -> np.ndarray:
        outputs = product(features, direction)
        return product(transposed, outputs - outputs.mean(0))

    return through


def _solve(scatter: Product, goal: np.ndarray, penalty: np.float32) -> np.ndarray:
    residual = goal.copy()
    solution, direction = np.zeros_like(residual), residual.copy()
    length = _dot(residual, residual)
    enough = TOLERANCE**2 * length
    for _ in range(MAX_STEPS):
        if (length <= enough).all():
            break
        change = scatter(direction)
        change += penalty * direction
        step = length / (_dot(direction, change) + 1e-20)
        solution += step * direction
        residual -= step * change
        length, previous = _dot(residual, residual), length
        direction *= length / (previous + 1e-20)
        direction += residual
    return solution


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("fl,fl->l", a, b)
