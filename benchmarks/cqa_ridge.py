"""Time CQA's ridge regression against scikit-learn's Ridge, on the probes that a table of questions needs.

Both fit each penalty to the same tolerance. The error is the largest difference from tightly converged predictions.

OMP_NUM_THREADS=1 python -m benchmarks.cqa_ridge TABLE [--task categories] [--encoder auto]
"""

import argparse
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge

from models.cqa.config import CqaConfig
from models.cqa.default.features import FeatureReader
from models.cqa.default.ridge import TOLERANCE, Matrix, fit_ridge, predict_ridge
from models.cqa.labels import COLUMNS, Labels
from models.resources import Resources
from stores.tables import read_table

CHECKED_LABELS = 4  # the tightly converged solution is slow, so it is made for a few labels only


def scikit_learn(
    features: Matrix, targets: np.ndarray, penalties: Sequence[float], solver: str, tolerance: float = TOLERANCE
) -> np.ndarray:
    """The weights of `fit_ridge`, in its layout."""
    mean = np.asarray(features.mean(0)).ravel()
    values = features.data if sparse.issparse(features) else features
    variance = float(np.square(values).sum() / len(targets) - mean @ mean)
    models = [Ridge(penalty * variance, solver=solver, tol=tolerance).fit(features, targets) for penalty in penalties]
    return np.stack([np.vstack([model.coef_.T, model.intercept_]) for model in models])


def compare(name: str, features: Matrix, targets: np.ndarray, penalties: Sequence[float], solvers: list[str]) -> None:
    exact = scikit_learn(features, targets[:, :CHECKED_LABELS], penalties, solvers[0], tolerance=1e-6)
    expected = np.stack(predict_ridge(features, exact))
    methods = {"pool5": fit_ridge} | {solver: partial(scikit_learn, solver=solver) for solver in solvers}
    for method, fit in methods.items():
        started = time.process_time()
        weights = fit(features, targets, penalties)
        seconds = time.process_time() - started
        error = np.abs(np.stack(predict_ridge(features, weights[..., :CHECKED_LABELS])) - expected).max()
        print(f"| {name}, {features.shape[1]:,} columns | {method} | {seconds:.2f} | {error:.4f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--task", choices=list(COLUMNS), default="categories")
    parser.add_argument("--encoder", default="auto", help="none skips the embeddings")
    options = parser.parse_args()
    table = read_table("questions", options.table)
    config = CqaConfig(pictures=False, encoder=options.encoder)
    reader, features = FeatureReader.fit(table, config, Resources())
    truth = Labels.choose(options.task, table, config).matrix(table)
    rows = np.flatnonzero(truth.any(1))
    features = features.take(rows)
    targets = truth[rows].astype(np.float32)
    penalties = reader.constants.penalties

    print(f"{len(rows):,} questions, {targets.shape[1]} labels, {len(penalties)} penalties")
    print("| features | solver | CPU seconds | error |")
    compare("TF-IDF", features.tfidf, targets, penalties, ["sparse_cg", "lsqr"])
    if reader.encoder:
        compare("embeddings", features.text_embedding, targets, penalties, ["cholesky"])


if __name__ == "__main__":
    main()
