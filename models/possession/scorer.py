"""The base class of the networks and baselines, each of which scores the labels of all six tasks for a pair."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from models.pictures.choice import choose_sets
from models.possession.config import PossessionConfig
from models.possession.labels import TASKS, Labels, Scores, balanced_weights, label_counts
from models.possession.pairs import LabelledPairs, Pairs
from models.resources import Resources
from models.training.loop import Trainer
from stores.manifest import DEFAULT_TAGS
from stores.tables import Table

State = tuple[dict[str, Any], dict[str, Tensor]]  # a scorer's parts of vocabulary.json and weights.safetensors


class Scorer(ABC):
    """Learns from labelled pairs, and gives a logit for each label of each task."""

    def __init__(self, config: PossessionConfig, resources: Resources) -> None:
        self.config = config
        self.resources = resources
        self.picture = config.picture  # the name of the feature set that is pooled
        self.picture_width = 0  # of the pooled features; 0 when training saw none
        self.reads_tags = False
        self.unvalidated_tasks: list[str] = []  # those that should have stopped early, and had no labels to do so on

    @abstractmethod
    def fit(self, train: LabelledPairs, validation: LabelledPairs | None, trainer: Trainer) -> None: ...

    @abstractmethod
    def logits(self, pairs: Pairs) -> Scores:
        """Unnormalised scores for at least the tasks that had labels."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None: ...

    def choose_inputs(self, train: Table) -> None:
        """Decide which features of the pictures are read. With no pictures to train on, none are."""
        self.picture = self.config.picture if train.has_images else None
        if self.picture == "auto":
            self.picture = choose_sets(self.resources.pictures, train)[0]
        self.picture_width = self.resources.pictures.width(self.picture) if self.picture else 0
        self.reads_tags = train.has_images and self.config.tags > 0

    def feature_sets(self) -> list[str]:
        names = [self.picture] if self.picture and self.picture_width else []
        return [*names, DEFAULT_TAGS] if self.reads_tags else names

    def pooled_features(self, table: Table, name: str | None, width: int) -> np.ndarray:
        """(rows, width) of a feature set, with zeros where there is no picture."""
        if name and width and table.has_images:
            return self.resources.pictures.pooled(name, table)
        return np.zeros((len(table), width), np.float32)

    def top_tags(self, table: Table) -> list[list[str]]:
        """The labels of each row's best tags."""
        if not (self.reads_tags and table.has_images):
            return [[] for _ in range(len(table))]
        best_tags = [tags[: self.config.tags] for tags in self.resources.pictures.tags(table)]
        return [[tag.label for tag in tags] for tags in best_tags]

    def label_weights(self, labels: Labels, task: str) -> np.ndarray:
        """The weight of each of the task's labels in the loss."""
        if self.config.balance:
            return balanced_weights(label_counts(labels[task], task))
        return np.ones(len(TASKS[task]))
