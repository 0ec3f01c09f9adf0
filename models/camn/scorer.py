"""What every variant does: give each of a query's candidates a score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from torch import Tensor

from models.camn.config import CamnConfig
from models.camn.history import History
from models.camn.merge import Merge
from models.camn.queries import Queries
from models.resources import Resources
from models.training.loop import MIN_STEPS, Trainer
from stores.tables import Table

State = tuple[dict[str, Any], dict[str, Tensor | np.ndarray]]  # for vocabulary.json and weights.safetensors
MIN_BATCH = 16


class Attention(NamedTuple):
    """The weights that the report draws on one post's words and picture regions."""

    words: list[str]
    word_weights: Sequence[float] | None = None
    region_weights: Sequence[float] | None = None


class Scorer(ABC):
    """One variant's way to score candidates."""

    can_update = False

    def __init__(self, config: CamnConfig, resources: Resources, history: History) -> None:
        self.config = config
        self.resources = resources
        self.history = history

    @abstractmethod
    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        """Learn from `table`, whose rows are the history's posts in the same order."""

    @abstractmethod
    def score(self, queries: Queries) -> np.ndarray:
        """A logit for each (query, candidate) pair."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None: ...

    def feature_sets(self) -> list[str]:
        return []

    def update(self, table: Table, merge: Merge) -> list[str]:
        """Switch to the history that `table` was merged into. Gives the reasons to train again, if there are any."""
        raise NotImplementedError

    def format_1_scores(self, logits: np.ndarray) -> np.ndarray:
        """The scores that a run of format 1 gives one query's candidates."""
        return softmax(logits)

    def attention(self, queries: Queries, users: np.ndarray) -> list[Attention]:
        """For each query, the words and regions that led to recommending its user in `users`."""
        return [Attention(post) for post in self.history.words(queries.table)]

    def notes(self) -> list[str]:
        """What a reader of the results should know about this model and its history."""
        return []

    def batch_size(self, query_count: int) -> int:
        """The configured batch size, or a smaller one if an epoch would have too few steps."""
        return min(self.config.batch_size, max(MIN_BATCH, query_count // MIN_STEPS))
