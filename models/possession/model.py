"""The possession model, as the shared training, evaluation and prediction code uses it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from models.base import Model
from models.possession import metrics, outputs, reposts
from models.possession.baselines import BagOfWordsScorer
from models.possession.config import PossessionConfig, configure
from models.possession.finder import Finder
from models.possession.labels import LabelCounts, Scores, label_counts
from models.possession.lstm import LstmScorer, VectorCache
from models.possession.pairs import Pairs, find_pairs, labelled_pairs
from models.possession.probe import ProbeScorer
from models.possession.scorer import Scorer
from models.possession.splits import split_by_post
from models.resources import Resources
from models.runs.results import MODEL, Evaluation
from models.tensors import prefixed, under
from models.training.loader import in_order
from models.training.loop import Trainer
from models.training.splits import Split
from stores.errors import InputError
from stores.tables import Table

SCORERS: dict[str, type[Scorer]] = {"logistic": BagOfWordsScorer, "probe": ProbeScorer, "lstm": LstmScorer}
PAIRS_AT_ONCE = 8192  # bounds the memory that features take


class Possession(Model[PossessionConfig]):
    """Labels whether a post's author has an object that it names, and how and when."""

    kind = "pairs"
    columns = outputs.COLUMNS
    configure = staticmethod(configure)

    def __init__(self, config: PossessionConfig, resources: Resources) -> None:
        super().__init__(config, resources)
        self.finder = Finder(config)
        self.training_counts: LabelCounts = {}
        self.training_fingerprints = np.empty((0, 3), np.int64)  # see `reposts.fingerprints`
        # Every run trains the logistic baseline too. The majority baseline has no scorer.
        names = [name for name in SCORERS if name in ("logistic", config.network)]
        self.scorers = {name: SCORERS[name](config, resources) for name in names}

    @classmethod
    def for_folds(cls, config: PossessionConfig, resources: Resources, table: Table) -> Iterator[Self]:
        vector_cache = VectorCache(table)
        while True:
            model = cls(config, resources)
            scorer = model.scorers.get(config.network)
            if isinstance(scorer, LstmScorer):
                scorer.vector_cache = vector_cache
            yield model

    def feature_sets(self) -> list[str]:
        return [name for scorer in self.scorers.values() for name in scorer.feature_sets()]

    def splits(self, table: Table) -> list[Split]:
        return split_by_post(table, self.config, validate_folds=self.config.network == "lstm")

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        train_pairs = labelled_pairs(train)
        validation_pairs = None if validation is None else labelled_pairs(validation)
        self.training_counts = {task: label_counts(labels, task) for task, labels in train_pairs.labels.items()}
        self.training_fingerprints = reposts.fingerprints(train_pairs.pairs.table)
        for scorer in self.scorers.values():
            scorer.fit(train_pairs, validation_pairs, trainer)

    def learned_rows(self, train: Table) -> np.ndarray:
        return self.training_fingerprints[:, reposts.POST]

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        pairs, truth, _ = labelled_pairs(table)
        networks = {MODEL: self.config.network, "majority": "majority", "logistic": "logistic"}
        scores = {name: self.scores(pairs, network) for name, network in networks.items()}
        groups = reposts.groups(pairs.table)
        counts = metrics.FoldCounts(
            confusions={name: metrics.confusions(truth, values, groups) for name, values in scores.items()},
            training_counts=self.training_counts,
            min_examples=self.config.min_examples,
            reposts=reposts.count_reposts(pairs.table, self.training_fingerprints),
            unvalidated_tasks=[task for scorer in self.scorers.values() for task in scorer.unvalidated_tasks],
        )
        evaluation = metrics.score([counts])
        evaluation.raw = counts
        if len(pairs) < len(table):
            evaluation.counts["rows without labels"] = len(table) - len(pairs)
        probabilities = self._with_real_proportions(scores[MODEL])
        evaluation.predictions = outputs.labelled_predictions(pairs, truth, scores[MODEL], probabilities)
        evaluation.examples = outputs.report_examples(pairs, truth, scores[MODEL], examples)
        return evaluation

    @staticmethod
    def combine(folds: list[Evaluation]) -> Evaluation:
        pooled = metrics.score([fold.raw for fold in folds])
        pooled.examples = folds[-1].examples
        pooled.notes.insert(0, f"Pooled over {len(folds)} folds, with the standard deviation between them.")
        return pooled

    def predict(self, table: Table, top: int, exclude: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        if exclude:
            raise InputError("possession recommends no users, so there is no one to exclude. Leave out --exclude.")
        pairs = find_pairs(table, self.finder)
        if not len(pairs):
            return []
        scores = self.scores(pairs, self.config.network)
        probabilities = {
            task: self.calibration.probabilities(task, values, exclusive=True)
            for task, values in self._with_real_proportions(scores).items()
        }
        return outputs.predicted_rows(pairs, scores, probabilities)

    def scores(self, pairs: Pairs, network: str) -> Scores:
        """The scores that decide each trained task's label. They sum to 1, and a label that training lacked has 0."""
        trained = {task: counts for task, counts in self.training_counts.items() if counts.any()}
        if network == "majority":
            return {task: np.tile(counts / counts.sum(), (len(pairs), 1)) for task, counts in trained.items()}
        scorer = self.scorers[network]
        parts = [scorer.logits(pairs.take(rows)) for rows in in_order(len(pairs), PAIRS_AT_ONCE)]
        scores = {}
        for task, counts in trained.items():
            logits = np.concatenate([part[task] for part in parts])
            scores[task] = _softmax(np.where(counts > 0, logits, -np.inf))
        return scores

    def _with_real_proportions(self, scores: Scores) -> Scores:
        """Balanced training takes the labels to be equally common. This puts their real proportions back."""
        if not self.config.balance or self.config.network == "majority" or self.is_format_1:
            return scores
        weighted = {task: values * self.training_counts[task] for task, values in scores.items()}
        return {task: values / values.sum(axis=1, keepdims=True) for task, values in weighted.items()}

    def state(self) -> tuple[dict[str, Any], Mapping[str, Tensor | np.ndarray]]:
        counts = {task: counts.tolist() for task, counts in self.training_counts.items()}
        vocabulary: dict[str, Any] = {"counts": counts}
        tensors: dict[str, Tensor | np.ndarray] = {"learned": self.training_fingerprints}
        for name, scorer in self.scorers.items():
            scorer_vocabulary, scorer_tensors = scorer.state()
            inputs = {"picture_width": scorer.picture_width, "reads_tags": scorer.reads_tags, "picture": scorer.picture}
            vocabulary[name] = scorer_vocabulary | inputs
            tensors |= prefixed(name, scorer_tensors)
        return vocabulary, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.training_counts = {task: np.array(counts) for task, counts in vocabulary["counts"].items()}
        self.training_fingerprints = tensors["learned"].numpy()
        for name, scorer in self.scorers.items():
            saved = vocabulary[name]
            scorer.picture_width = saved["picture_width"]
            scorer.reads_tags = saved["reads_tags"]
            scorer.picture = saved.get("picture", self.config.picture)  # release 0.1.0 saved none
            scorer.restore(saved, under(name, tensors))


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
