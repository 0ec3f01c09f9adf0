"""The paper's logistic regression over a bag of words. Its majority baseline is only label counts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.possession.classifier import Classifier, Labelled, State
from models.possession.labels import TASKS, UNLABELLED, Probabilities
from models.possession.pairs import Pairs
from models.text.tfidf import Tfidf
from models.text.words import words
from models.training.loop import Trainer


class BagOfWords(Classifier):
    bag: Tfidf
    weights: dict[str, np.ndarray]  # task -> (words + 1, labels); the last row is the intercept

    def fit(self, train: Labelled, validation: Labelled | None, trainer: Trainer) -> None:
        from sklearn.linear_model import LogisticRegression  # slow to import, and not needed to predict

        pairs, labels = train
        texts = _words(pairs)
        self.bag = Tfidf.fit(texts)
        counts = self.bag.counts(texts)
        self.weights = {task: np.zeros((len(self.bag.words) + 1, len(TASKS[task])), np.float32) for task in TASKS}
        for task, truth in labels.items():
            known = truth != UNLABELLED
            if len(set(truth[known])) > 1 and self.bag.words:
                fitted = LogisticRegression(class_weight="balanced" if self.config.balance else None, max_iter=1000)
                fitted.fit(counts[known], truth[known])
                # With two classes there is one row of weights, that of the second.
                columns = fitted.classes_[-len(fitted.coef_) :]
                self.weights[task][:, columns] = np.vstack([fitted.coef_.T, fitted.intercept_])

    def logits(self, pairs: Pairs) -> Probabilities:
        counts = self.bag.counts(_words(pairs))
        return {task: counts @ weights[:-1] + weights[-1] for task, weights in self.weights.items()}

    def state(self) -> State:
        return {"words": self.bag.words}, {task: torch.from_numpy(w) for task, w in self.weights.items()}

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.bag = Tfidf(vocabulary["words"], np.ones(len(vocabulary["words"])))
        self.weights = {task: weights.numpy() for task, weights in tensors.items()}


def _words(pairs: Pairs) -> list[list[str]]:
    return [words(text) for text, _ in pairs.plain]
