"""What a model gives the shared training, evaluation and prediction code."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, Self

import numpy as np
from torch import Tensor

from models.config import C
from models.resources import Resources
from models.runs.calibration import Calibration
from models.runs.results import Evaluation, mean_over_folds
from models.training.loop import Trainer
from models.training.splits import Split, fold_splits, random_split, time_folds, time_split
from stores.tables import Table


class Model(ABC, Generic[C]):
    """One of the trainable models, with all its presets and variants."""

    kind: ClassVar[str]  # the table that it reads: posts, questions or pairs
    columns: ClassVar[tuple[str, ...]] = ()  # the output's column names, needed only if `predict` can give no rows

    def __init__(self, config: C, resources: Resources) -> None:
        self.config = config
        self.resources = resources
        self.calibration = Calibration()  # `train` fits it after `fit`, and `predict` passes every score through it
        self.is_format_1 = False  # such a run keeps the scores that it always gave

    @staticmethod
    @abstractmethod
    def configure(preset: str, variant: str | None) -> C:
        """The settings of a preset and variant, before the user's own."""

    @classmethod
    def for_folds(cls, config: C, resources: Resources, table: Table) -> Iterator[Self]:
        """A fresh model for each split of this table. They may share work that reads no labels."""
        while True:
            yield cls(config, resources)

    def splits(self, table: Table) -> list[Split]:
        """One split, or one for each fold."""
        config = self.config
        shares = config.validation_share, config.test_share
        if config.splits_by_time(table.is_dated) and table.times is not None:
            if config.folds:
                return time_folds(table.times, config.folds, config.validation_share, config.split_seed)
            return [time_split(table.times, *shares, config.split_seed)]
        if config.folds:
            return fold_splits(len(table), config.folds, config.validation_share, config.split_seed)
        return [random_split(len(table), *shares, config.split_seed)]

    @abstractmethod
    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        """Learn from `train` alone, calling `trainer.fit` once for each stage.

        The refit is a second call, with all rows and no validation part, and must learn everything anew.
        A resumed run calls this again from the top, so it must depend on nothing but its arguments and the settings.
        """

    @abstractmethod
    def feature_sets(self) -> list[str]:
        """The feature sets that the fitted model reads. The run saves their recipes, and refuses any others."""

    def learned_rows(self, train: Table) -> np.ndarray:
        """The `row_hashes` of those rows of the last `fit` that were not skipped for having no label."""
        return train.row_hashes()

    @abstractmethod
    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        """Metrics beside the baselines, the predictions before calibration, and this many examples for the report."""

    @abstractmethod
    def predict(self, table: Table, top: int, exclude: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        """The rows that `predict` writes. No row may list a user in `exclude`, whose names are normalised."""

    @property
    def can_update(self) -> bool:
        """Whether `update` works. A run whose model cannot be updated keeps its rows, to be trained again."""
        return False

    def update(self, table: Table) -> list[str]:
        """Add labelled rows to a restored model in place, and return the reasons why a full `train` is due.

        It should take time in proportion to their number. A row with a known id replaces the earlier row. The
        features of the pictures in `resources.store.removed()` must be dropped.
        """
        raise NotImplementedError

    @abstractmethod
    def state(self) -> tuple[dict[str, Any], Mapping[str, Tensor | np.ndarray]]:
        """The contents of vocabulary.json and weights.safetensors."""

    @abstractmethod
    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Take back what `state` gave. The tensors are on the CPU: move each network to the device, in eval mode."""

    @staticmethod
    def combine(folds: list[Evaluation]) -> Evaluation:
        return mean_over_folds(folds)
