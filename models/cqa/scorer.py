"""The interface that the default and the paper's networks implement, and the two chance baselines."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from models.cqa.config import CqaConfig
from models.cqa.labels import CATEGORIES, Labels
from models.resources import Resources
from models.training.loop import Trainer
from stores.tables import Table

PAPER_THRESHOLD = 0.5


@dataclass
class Scores:
    """One task's results for some questions. The last two are filled only when asked to explain."""

    labels: np.ndarray  # (questions, labels), from 0 to 1
    picture_weight: np.ndarray | None = None  # (questions,), 0 without a picture
    words: np.ndarray | None = None  # (questions, words): the weight of each of a question's first words
    regions: np.ndarray | None = None  # (questions, regions): the weight of each region of its picture


class Scorer(ABC):
    """Learns to score every label of each task for a question."""

    def __init__(self, config: CqaConfig, resources: Resources, tasks: dict[str, Labels]) -> None:
        self.config = config
        self.resources = resources
        self.tasks = tasks

    @abstractmethod
    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None: ...

    @abstractmethod
    def score(self, table: Table, explain: bool = False) -> dict[str, Scores]: ...

    def feature_sets(self) -> list[str]:
        """The store's feature sets that scoring reads."""
        return []

    def assign(self, scores: np.ndarray) -> np.ndarray:
        """(questions, categories) booleans: which categories these scores assign."""
        return scores >= PAPER_THRESHOLD

    def knows_askers(self, table: Table) -> list[bool | None]:
        """Whether the run has any history of each question's author. None without an author, or if it reads none."""
        return [None] * len(table)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scorer's entries in vocabulary.json, and its tensors or arrays by name."""
        return {}, {}

    @abstractmethod
    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None: ...


class ChanceScorer(Scorer):
    """The paper's Random and Weighted Random, which need only the labels' counts."""

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        """There is nothing to learn."""

    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """There is nothing to load."""

    def score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        # Seeded by its id, a question gets the same draw in any table.
        seeds = [xxhash.xxh3_64_intdigest(f"{self.config.seed} {value}".encode()) for value in table.ids]
        scores = {}
        for task, labels in self.tasks.items():
            draws = np.stack([self._draw(labels, seed) for seed in seeds])
            scores[task] = Scores(labels.raise_parents(draws))
        return scores

    def _draw(self, labels: Labels, seed: int) -> np.ndarray:
        """One question's scores: 1 for a single random category, or a ranking of all experts."""
        rng = np.random.default_rng(seed)
        is_weighted = self.config.variant == "weighted-random"
        shares = np.array(labels.alone) / sum(labels.alone)
        if labels.task != CATEGORIES:
            return shares if is_weighted else rng.random(len(labels))
        scores = np.zeros(len(labels))
        scores[rng.choice(len(labels), p=shares if is_weighted else None)] = 1
        return scores
