"""Possession as the shared training, evaluation and prediction code sees it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from models.base import Model
from models.possession import metrics, reposts
from models.possession.baselines import BagOfWords
from models.possession.classifier import Classifier
from models.possession.config import PossessionConfig, configure
from models.possession.finder import Finder
from models.possession.labels import ONLY_IF_POSSESSED, TASKS, UNLABELLED, Labels, Probabilities, label_counts
from models.possession.lstm import Corpus, Lstms
from models.possession.pairs import Pairs, find_pairs, labelled_pairs
from models.possession.probe import Probe
from models.possession.splits import split_by_post
from models.resources import Resources
from models.runs.predictions import Predictions
from models.runs.results import MODEL, Evaluation, Example
from models.tensors import prefixed, under
from models.training.loader import in_order
from models.training.loop import Trainer
from models.training.splits import Split
from stores.errors import InputError
from stores.tables import Table

NETWORKS: dict[str, type[Classifier]] = {"probe": Probe, "lstm": Lstms}
PAIRS_AT_A_TIME = 8192  # bounds the memory that features take


class Possession(Model[PossessionConfig]):
    """Labels whether a post's author has an object that it names, and how and when."""

    kind = "pairs"
    columns = ("post_id", "possessee", "start", *TASKS, *(f"prob_{t}_{label}" for t in TASKS for label in TASKS[t]))
    configure = staticmethod(configure)

    def __init__(self, config: PossessionConfig, resources: Resources) -> None:
        super().__init__(config, resources)
        self.finder = Finder(config)
        self.counts: dict[str, np.ndarray] = {}  # task -> the training examples of each label
        self.learned = np.empty((0, 3), np.int64)  # `reposts.marks` of the training rows
        self.classifiers: dict[str, Classifier] = {"logistic": BagOfWords(config, resources)}
        if config.network in NETWORKS:
            self.classifiers[config.network] = NETWORKS[config.network](config, resources)

    @classmethod
    def for_folds(cls, config: PossessionConfig, resources: Resources, table: Table) -> Iterator[Self]:
        corpus = Corpus(table)
        while True:
            model = cls(config, resources)
            if isinstance(lstms := model.classifiers.get("lstm"), Lstms):
                lstms.corpus = corpus
            yield model

    def feature_sets(self) -> list[str]:
        return [name for classifier in self.classifiers.values() for name in classifier.feature_sets()]

    def splits(self, table: Table) -> list[Split]:
        return split_by_post(table, self.config, validate_folds=self.config.network == "lstm")

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        labelled = labelled_pairs(train)[:2]
        held_out = None if validation is None else labelled_pairs(validation)[:2]
        self.counts = {task: label_counts(labels, task) for task, labels in labelled[1].items()}
        self.learned = reposts.marks(labelled[0].table)
        for classifier in self.classifiers.values():
            classifier.fit(labelled, held_out, trainer)

    def learned_rows(self, train: Table) -> np.ndarray:
        return self.learned[:, 0]

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        pairs, truth, _ = labelled_pairs(table)
        networks = {MODEL: self.config.network, "majority": "majority", "logistic": "logistic"}
        scores = {name: self.scores(pairs, network) for name, network in networks.items()}
        groups = reposts.groups(pairs.table)
        confusions = {name: metrics.confusions(truth, values, groups) for name, values in scores.items()}
        unvalidated = [task for classifier in self.classifiers.values() for task in classifier.unvalidated]
        repeated = reposts.count_reposts(pairs.table, self.learned)
        outcome = metrics.Outcome(confusions, self.counts, self.config.min_examples, repeated, unvalidated)
        evaluation = metrics.score([outcome])
        evaluation.raw = outcome
        evaluation.predictions = self._predictions(pairs, truth, scores[MODEL])
        if unlabelled := len(table) - len(pairs):
            evaluation.counts["rows without labels"] = unlabelled
        # The rarer labels first, or the report of a skewed set would show nothing but "never".
        turns = np.zeros(len(pairs), int)
        for label in np.unique(truth["existence"]):
            turns[truth["existence"] == label] = np.arange((truth["existence"] == label).sum())
        shown = np.argsort(turns, kind="stable")[:examples]
        evaluation.examples = [_example(pairs, row, scores[MODEL], truth) for row in shown]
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
        scores = self.scores(pairs, self.config.network) if len(pairs) else {}
        chances = {
            task: self.calibration.probabilities(task, values, exclusive=True)
            for task, values in self._unbalanced(scores).items()
        }
        rows = []
        for row, keys in enumerate(_keys(pairs)):
            labels = _decide(scores, row)
            rows.append(keys | labels | _probability_columns(chances, labels, row))
        return rows

    def scores(self, pairs: Pairs, network: str) -> Probabilities:
        """What each task's label is decided by. A label that training never saw has 0."""
        trained = {task: counts for task, counts in self.counts.items() if counts.any()}
        if network == "majority":
            return {task: np.tile(counts / counts.sum(), (len(pairs), 1)) for task, counts in trained.items()}
        parts = [self.classifiers[network].logits(pairs.take(rows)) for rows in in_order(len(pairs), PAIRS_AT_A_TIME)]
        scores = {}
        for task, counts in trained.items():
            logits = np.where(counts > 0, np.concatenate([part[task] for part in parts]), -np.inf)
            scores[task] = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return scores

    def state(self) -> tuple[dict[str, Any], Mapping[str, Tensor | np.ndarray]]:
        vocabulary: dict[str, Any] = {"counts": {task: counts.tolist() for task, counts in self.counts.items()}}
        tensors: dict[str, Tensor | np.ndarray] = {"learned": self.learned}
        for name, classifier in self.classifiers.items():
            own, weights = classifier.state()
            vocabulary[name] = own | {"picture_width": classifier.picture_width, "reads_tags": classifier.reads_tags}
            vocabulary[name]["picture"] = classifier.picture
            tensors |= prefixed(name, weights)
        return vocabulary, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.counts = {task: np.array(counts) for task, counts in vocabulary["counts"].items()}
        self.learned = tensors["learned"].numpy()
        for name, classifier in self.classifiers.items():
            own = vocabulary[name]
            classifier.picture_width, classifier.reads_tags = own["picture_width"], own["reads_tags"]
            classifier.picture = own.get("picture", self.config.picture)
            classifier.restore(own, under(name, tensors))

    def _unbalanced(self, scores: Probabilities) -> Probabilities:
        """Balanced training takes the labels to be equally common. This puts their real proportions back."""
        if not self.config.balance or self.config.network == "majority" or self.is_format_1:
            return scores
        weighted = {task: values * self.counts[task] for task, values in scores.items()}
        return {task: values / values.sum(1, keepdims=True) for task, values in weighted.items()}

    def _predictions(self, pairs: Pairs, truth: Labels, scores: Probabilities) -> list[Predictions]:
        """Each task on the pairs that have its label."""
        keys, found = _keys(pairs), []
        for task, chances in self._unbalanced(scores).items():
            names, rows = np.array(TASKS[task], object), np.flatnonzero(truth[task] != UNLABELLED)
            predictions = Predictions(
                task,
                keys=[keys[row] for row in rows],
                labels=np.tile(names, (len(rows), 1)),
                scores=chances[rows].astype(float),
                predicted=names[scores[task][rows].argmax(1), None].tolist(),
                truth=names[truth[task][rows], None].tolist(),
                exclusive=True,
            )
            if len(rows):
                found.append(predictions)
        return found


def _keys(pairs: Pairs) -> list[dict[str, Any]]:
    rows = zip(pairs.table.ids, pairs.spans, strict=True)
    return [{"post_id": post_id, "possessee": span.text, "start": span.start} for post_id, span in rows]


def _decide(scores: Probabilities, row: int) -> dict[str, str | None]:
    """The six labels. Type and anchors need existence to be yes."""
    labels: dict[str, str | None] = dict.fromkeys(TASKS)
    for task, names in TASKS.items():
        if task in scores and (task not in ONLY_IF_POSSESSED or labels["existence"] == "yes"):
            labels[task] = names[scores[task][row].argmax()]
    return labels


def _probability_columns(chances: Probabilities, labels: dict[str, str | None], row: int) -> dict[str, float | None]:
    """Empty for a task that has no label in this row."""
    return {
        f"prob_{task}_{name}": round(float(chances[task][row, number]), 6) if labels[task] else None
        for task, names in TASKS.items()
        for number, name in enumerate(names)
    }


def _example(pairs: Pairs, row: int, scores: Probabilities, truth: Labels) -> Example:
    text, span, decided = pairs.table["text"][row], pairs.spans[row], _decide(scores, row)
    return Example(
        pairs.table.ids[row],
        f"{text[: span.start]}[{span.text}]{text[span.end :]}".split(),
        predicted=[f"{task}: {decided[task]}" for task in TASKS if decided[task]],
        truth=[f"{task}: {TASKS[task][truth[task][row]]}" for task in TASKS if truth[task][row] != UNLABELLED],
        image_hash=pairs.table.image_hashes[row],
        caption=f"possessee: {span.text}",
    )
