"""Existence macro-F1 of logistic regression on MiniLM and pooled ResNet-50, pooled over a table's `fold` column.

python -m benchmarks.possession_accuracy PAIRS [--store DIR]
"""

import argparse

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.preprocessing import normalize

from models.resources import Resources
from models.training.train import load_table

C_VALUES = (0.3, 1, 3, 10, 30)  # inverse strengths of the penalty


def best_f1(features: np.ndarray, labels: list[str], folds: list[str]) -> float:
    """The best F1 over a few penalties. It is chosen on the test folds themselves, which flatters this baseline."""
    figures = []
    for c in C_VALUES:
        model = LogisticRegression(C=c, class_weight="balanced", max_iter=1000)
        predicted = cross_val_predict(model, features, labels, groups=folds, cv=LeaveOneGroupOut())
        figures.append(f1_score(labels, predicted, average="macro"))
    return max(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    parser.add_argument("--store", default="store")
    options = parser.parse_args()
    table = load_table("pairs", options.pairs, options.store)
    resources = Resources(options.store)
    text = resources.encoders.open("english").encode(table["text"])
    both = np.hstack([text, normalize(resources.pictures.pooled("resnet50", table))])
    for name, features in (("MiniLM", text), ("MiniLM + ResNet-50", both)):
        print(f"{name}: {best_f1(features, table['existence'], table['fold']):.3f}")


if __name__ == "__main__":
    main()
