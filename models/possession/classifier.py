"""What the networks and baselines share: six label distributions for each pair."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from models.pictures.choice import choose_sets
from models.possession.config import PossessionConfig
from models.possession.labels import TASKS, Labels, Probabilities, balanced_weights, label_counts
from models.possession.pairs import Pairs
from models.resources import Resources
from models.training.loop import Trainer
from stores.manifest import DEFAULT_TAGS
from stores.tables import Table

Labelled = tuple[Pairs, Labels]
State = tuple[dict[str, Any], dict[str, Tensor]]


class Classifier(ABC):
    def __init__(self, config: PossessionConfig, resources: Resources) -> None:
        self.config = config
        self.resources = resources
        self.picture = config.picture
        self.picture_width = 0  # of the pooled features; 0 when training saw none
        self.reads_tags = False
        self.unvalidated: list[str] = []  # tasks that should have stopped early, and had no labels to do so on

    @abstractmethod
    def fit(self, train: Labelled, validation: Labelled | None, trainer: Trainer) -> None: ...

    @abstractmethod
    def logits(self, pairs: Pairs) -> Probabilities:
        """Unnormalised scores for at least the tasks that had labels."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None: ...

    def choose_inputs(self, train: Pairs) -> None:
        """Trained with no pictures, a model reads text alone and needs no store."""
        self.picture = self.config.picture if train.table.has_images else None
        if self.picture == "auto":
            self.picture = choose_sets(self.resources.pictures, train.table)[0]
        self.picture_width = self.resources.pictures.width(self.picture) if self.picture else 0
        self.reads_tags = train.table.has_images and self.config.tags > 0

    def feature_sets(self) -> list[str]:
        names = [self.picture] if self.picture and self.picture_width else []
        return [*names, DEFAULT_TAGS] if self.reads_tags else names

    def pooled(self, pairs: Pairs, name: str | None, width: int) -> np.ndarray:
        """(pairs, width) of a feature set, with zeros where there is no picture."""
        if name and width and pairs.table.has_images:
            return self.resources.pictures.pooled(name, pairs.table)
        return np.zeros((len(pairs), width), np.float32)

    def top_tags(self, table: Table) -> list[list[str]]:
        if self.reads_tags and table.has_images:
            return [[tag.label for tag in tags[: self.config.tags]] for tags in self.resources.pictures.tags(table)]
        return [[] for _ in range(len(table))]

    def label_weights(self, labels: Labels, task: str) -> np.ndarray:
        if self.config.balance:
            return balanced_weights(label_counts(labels[task], task))
        return np.ones(len(TASKS[task]))
