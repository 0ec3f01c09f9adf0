"""A complete small model: one linear layer that scores a question's categories from its words and its picture.

docs/extending.md explains how to add it to pool5.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.preprocessing import normalize
from torch import Tensor, nn

from models.base import Model
from models.config import Config
from models.metrics import Ratio
from models.pictures.choice import choose_sets
from models.runs.predictions import Predictions
from models.runs.results import MODEL, Evaluation
from models.text.tfidf import Tfidf
from models.text.words import words
from models.training.loader import Batch, shuffled
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import Table

TASK = "categories"


@dataclass(kw_only=True)
class LinearConfig(Config):
    """Each field can be changed with --set."""

    max_words: int = 2000
    learning_rate: float = 0.05


class LinearModel(Model[LinearConfig]):
    """Ranks a question's categories."""

    kind = "questions"

    @staticmethod
    def configure(preset: str, variant: str | None) -> LinearConfig:
        if preset != "default" or variant:
            raise InputError("This model has no presets or variants. Leave out --preset and --variant.")
        return LinearConfig()

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        if TASK not in train or not any(train[TASK]):
            raise InputError("No question has a category. Fill the categories column.")
        self.labels = sorted({label for labels in train[TASK] for label in labels})
        self.tfidf = Tfidf.fit([words(text) for text in train["text"]], max_size=self.config.max_words)
        self.picture_sets = choose_sets(self.resources.pictures, train) if train.has_images else []
        inputs = self._inputs(train)
        truth = self._truth(train).astype(np.float32)
        self.commonest = int(truth.sum(axis=0).argmax())
        self.network = nn.Linear(inputs.shape[1], len(self.labels))

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            for rows in shuffled(len(train), self.config.batch_size, rng):
                yield {"inputs": inputs[rows], "truth": truth[rows]}

        def loss(batch: Batch) -> Tensor:
            return F.binary_cross_entropy_with_logits(self.network(batch["inputs"]), batch["truth"])

        def validate() -> float:
            assert validation is not None
            return -float(np.square(self._scores(validation) - self._truth(validation)).mean())

        trainer.fit("linear", self.network, batches, loss, None if validation is None else validate)

    def feature_sets(self) -> list[str]:
        return self.picture_sets

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        scores = self._scores(table)
        truth = self._truth(table)
        labelled = np.array([bool(labels) for labels in table[TASK]])
        best_is_true = truth[np.arange(len(table)), scores.argmax(axis=1)]
        evaluation = Evaluation.of(
            {
                MODEL: {"precision@1": Ratio.mean(best_is_true, labelled)},
                "most frequent": {"precision@1": Ratio.mean(truth[:, self.commonest], labelled)},
            }
        )
        evaluation.counts = {"with a category": int(labelled.sum())}
        evaluation.headlines = {"precision@1": "with a category"}  # the key of `counts` that it is measured over

        questions = table.take(np.flatnonzero(labelled))
        labels, ranked_scores = self._ranked(scores[labelled])
        keys = [{"question_id": question_id} for question_id in questions.ids]
        best = labels[:, :1].tolist()
        evaluation.predictions = [
            Predictions(
                task=TASK, keys=keys, labels=labels, scores=ranked_scores, predicted=best, truth=questions[TASK]
            )
        ]
        return evaluation

    def predict(self, table: Table, top: int, exclude: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        labels, scores = self._ranked(self._scores(table))
        scores = self.calibration.probabilities(TASK, scores)
        return [
            {"question_id": question_id, TASK: labels[row, :top].tolist(), "scores": scores[row, :top].tolist()}
            for row, question_id in enumerate(table.ids)
        ]

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor | np.ndarray]]:
        vocabulary = {
            "labels": self.labels,
            "commonest": self.commonest,
            "words": self.tfidf.words,
            "picture_sets": self.picture_sets,
        }
        return vocabulary, {"idf": self.tfidf.idf, **self.network.state_dict()}

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.labels = vocabulary["labels"]
        self.commonest = vocabulary["commonest"]
        self.picture_sets = vocabulary["picture_sets"]
        self.tfidf = Tfidf(vocabulary["words"], tensors.pop("idf").numpy())
        self.network = nn.Linear(tensors["weight"].shape[1], len(self.labels), device=self.resources.device)
        self.network.load_state_dict(tensors)
        self.network.eval()

    def _inputs(self, table: Table) -> np.ndarray:
        """Each question's TF-IDF vector, followed by its pooled picture."""
        parts = [self.tfidf.transform([words(text) for text in table["text"]]).toarray()]
        for name in self.picture_sets:
            parts.append(normalize(self.resources.pictures.pooled(name, table)))
        return np.hstack(parts, dtype=np.float32)

    def _truth(self, table: Table) -> np.ndarray:
        return np.array([[label in labels for label in self.labels] for labels in table[TASK]])

    def _scores(self, table: Table) -> np.ndarray:
        inputs = torch.from_numpy(self._inputs(table)).to(self.resources.device)
        with torch.no_grad():
            return self.network(inputs).float().sigmoid().cpu().numpy()

    def _ranked(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's labels and their scores, best first."""
        order = np.argsort(-scores, axis=1, kind="stable")
        return np.array(self.labels)[order], np.take_along_axis(scores, order, axis=1)
