"""Ridge regression for many labels at once, on dense or sparse features."""

from typing import TypeAlias

import numpy as np
from scipy import sparse

Matrix: TypeAlias = np.ndarray | sparse.csr_matrix
MAX_STEPS = 40
TOLERANCE = 0.01  # of the first residual's length
LABELS_AT_ONCE = 128  # bounds the working memory


def ridge(features: Matrix, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Weights (features + 1, labels), the last row being the unpenalised intercept.

    The penalty is relative to the features' total variance, so it means the same for any kind.
    Conjugate gradients need only products with the features: time grows with their non-zeros.
    """
    weights = np.zeros((features.shape[1] + 1, targets.shape[1]), dtype=np.float32)
    if not len(targets):
        return weights
    is_sparse = isinstance(features, sparse.csr_matrix)
    mean = np.asarray(features.mean(0), dtype=np.float32).ravel()
    variance = np.square(features.data if is_sparse else features).sum() / len(targets) - mean @ mean
    transposed = features.T.tocsr() if isinstance(features, sparse.csr_matrix) else features.T
    for start in range(0, targets.shape[1], LABELS_AT_ONCE):
        part = slice(start, start + LABELS_AT_ONCE)
        wanted = targets[:, part].astype(np.float32)
        if variance > 1e-5:  # identical rows say nothing, and their rounding errors must not be fitted
            weights[:-1, part] = _solve(features, transposed, wanted - wanted.mean(0), np.float32(penalty * variance))
        weights[-1, part] = wanted.mean(0) - mean @ weights[:-1, part]
    return weights


def predict(features: Matrix, weights: np.ndarray) -> np.ndarray:
    return features @ weights[:-1] + weights[-1]


def _solve(features: Matrix, transposed: Matrix, centred: np.ndarray, penalty: np.float32) -> np.ndarray:
    residual = transposed @ centred
    solution, direction = np.zeros_like(residual), residual.copy()
    length = _dot(residual, residual)
    enough = TOLERANCE**2 * length
    for _ in range(MAX_STEPS):
        if (length <= enough).all():
            break
        outputs = features @ direction
        change = transposed @ (outputs - outputs.mean(0)) + penalty * direction
        step = length / (_dot(direction, change) + 1e-20)
        solution += step * direction
        residual -= step * change
        length, previous = _dot(residual, residual), length
        direction = residual + length / (previous + 1e-20) * direction
    return solution


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("fl,fl->l", a, b)
