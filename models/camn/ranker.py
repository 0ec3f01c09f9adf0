"""What every variant does: score each query's candidates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from torch import Tensor

from models.camn.config import CamnConfig
from models.camn.history import Candidates, Change, History, View, mentions_of
from models.resources import Resources
from models.training.loop import MIN_STEPS, Trainer
from stores.tables import Table

State = tuple[dict[str, Any], dict[str, Tensor | np.ndarray]]
MIN_BATCH = 16


@dataclass
class Queries:
    """Posts to recommend for, and the history that they may see."""

    table: Table
    view: View
    config: CamnConfig

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def authors(self) -> np.ndarray:
        return self.view.history.numbers(self.table["author"])

    @cached_property
    def candidates(self) -> Candidates:
        config = self.config
        limits = config.min_candidates, config.max_candidates, config.new_author_candidates
        return self.view.candidates(self.authors, *limits)

    @cached_property
    def truth(self) -> np.ndarray:
        """Whether each candidate was mentioned."""
        history, size = self.view.history, self.view.size
        mentioned = mentions_of(self.table)
        posts = np.repeat(np.arange(len(self)), [len(users) for users in mentioned])
        users = history.numbers([user for post in mentioned for user in post])
        return np.isin(self.candidates.queries * size + self.candidates.users, posts * size + users)

    @cached_property
    def cues(self) -> np.ndarray:
        """(queries, 2), for calibration: how often the author's mentions were repeats, and how few they were."""
        counts = self.view.counts
        mentions = np.asarray(counts.sum(axis=1)).ravel()[self.authors]
        repeats = mentions - np.diff(counts.indptr)[self.authors]
        repeated_share = (repeats + 1) / (mentions + 2)
        return np.stack([np.log(2 * repeated_share), 1 / np.sqrt(1 + mentions)], axis=1)


class Attention(NamedTuple):
    words: list[str]
    word_weights: Sequence[float] | None = None
    region_weights: Sequence[float] | None = None


class Ranker(ABC):
    """One variant's way to score candidates."""

    can_update = False

    def __init__(self, config: CamnConfig, resources: Resources, history: History) -> None:
        self.config = config
        self.resources = resources
        self.history = history

    @abstractmethod
    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        """Learn from the history's own table. It holds what is needed to rank from that history."""

    @abstractmethod
    def score(self, queries: Queries) -> np.ndarray:
        """A logit for each candidate."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None: ...

    def feature_sets(self) -> list[str]:
        return []

    def update(self, table: Table, change: Change) -> list[str]:
        """Rank from the changed history, which has taken this table. Gives the reasons to train again."""
        raise NotImplementedError

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The scores that a run of format 1 gives one query's candidates."""
        return softmax(logits) if len(logits) else logits

    def attention(self, queries: Queries, users: np.ndarray) -> list[Attention]:
        """What each query's recommendation of its user rests on."""
        return [Attention(post) for post in self.history.words(queries.table)]

    def notes(self) -> list[str]:
        """What a reader of the results should know about this model and its history."""
        return []

    def batch_size(self, queries: int) -> int:
        """Smaller for a small table."""
        return min(self.config.batch_size, max(MIN_BATCH, queries // MIN_STEPS))
