"""The paper's baseline of logistic regression on a bag of words. Its majority baseline needs only label counts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.possession.labels import TASKS, UNLABELLED, Scores
from models.possession.pairs import LabelledPairs, Pairs
from models.possession.scorer import Scorer, State
from models.text.tfidf import Tfidf
from models.text.words import words
from models.training.loop import Trainer


class BagOfWordsScorer(Scorer):
    """Fits one logistic regression on the post's word counts for each task."""

    bag: Tfidf  # only its words and counts are used
    weights: dict[str, np.ndarray]  # task -> (words + 1, labels); the last row is the intercept

    def fit(self, train: LabelledPairs, validation: LabelledPairs | None, trainer: Trainer) -> None:
        texts = _words(train.pairs)
        self.bag = Tfidf.fit(texts)
        counts = self.bag.counts(texts)
        self.weights = {task: self._fit_task(task, counts, train.labels[task]) for task in TASKS}

    def _fit_task(self, task: str, counts: Any, truth: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import LogisticRegression  # slow to import, and not needed to predict

        weights = np.zeros((len(self.bag.words) + 1, len(TASKS[task])), np.float32)
        is_labelled = truth != UNLABELLED
        if len(set(truth[is_labelled])) < 2 or not self.bag.words:
            return weights
        regression = LogisticRegression(class_weight="balanced" if self.config.balance else None, max_iter=1000)
        regression.fit(counts[is_labelled], truth[is_labelled])
        # With two classes there is one row of weights, that of the second.
        fitted_labels = regression.classes_[-len(regression.coef_) :]
        weights[:, fitted_labels] = np.vstack([regression.coef_.T, regression.intercept_])
        return weights

    def logits(self, pairs: Pairs) -> Scores:
        counts = self.bag.counts(_words(pairs))
        return {task: counts @ weights[:-1] + weights[-1] for task, weights in self.weights.items()}

    def state(self) -> State:
        tensors = {task: torch.from_numpy(weights) for task, weights in self.weights.items()}
        return {"words": self.bag.words}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.bag = Tfidf(vocabulary["words"], np.ones(len(vocabulary["words"])))
        self.weights = {task: weights.numpy() for task, weights in tensors.items()}


def _words(pairs: Pairs) -> list[list[str]]:
    return [words(context.text) for context in pairs.without_html]
