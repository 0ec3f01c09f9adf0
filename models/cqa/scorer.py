"""What the default, the paper's networks and the chance baselines have in common."""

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

Tensors = dict[str, Any]  # by name: tensors or arrays


@dataclass
class Scores:
    """One task's results for some questions. The last two are filled only when asked to explain."""

    labels: np.ndarray  # (questions, labels), from 0 to 1
    picture_weight: np.ndarray | None = None  # (questions,), 0 without a picture
    words: np.ndarray | None = None  # (questions, the first words)
    regions: np.ndarray | None = None  # (questions, regions)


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
        return []

    def assign(self, scores: np.ndarray) -> np.ndarray:
        """Which categories these scores assign. The paper cuts at one half."""
        return scores >= 0.5

    def knows_askers(self, table: Table) -> list[bool | None]:
        """Whether there is any history of each question's author. None where it has no author, or none is read."""
        return [None] * len(table)

    def state(self) -> tuple[dict[str, Any], Tensors]:
        return {}, {}

    @abstractmethod
    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None: ...


class Chance(Scorer):
    """The paper's Random and Weighted Random, which need only the labels' counts."""

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        """There is nothing to learn."""

    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """There is nothing to take back."""

    def score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        # Seeded by its id, a question gets the same draw in any table.
        seeds = [xxhash.xxh3_64_intdigest(f"{self.config.seed} {value}".encode()) for value in table.ids]
        return {
            task: Scores(labels.raise_parents(np.stack([self._draw(labels, seed) for seed in seeds])))
            for task, labels in self.tasks.items()
        }

    def _draw(self, labels: Labels, seed: int) -> np.ndarray:
        rng, weighted = np.random.default_rng(seed), self.config.variant == "weighted-random"
        shares = np.array(labels.alone) / sum(labels.alone)
        if labels.task == CATEGORIES:
            return 1.0 * (np.arange(len(labels)) == rng.choice(len(labels), p=shares if weighted else None))
        return shares if weighted else rng.random(len(labels))
