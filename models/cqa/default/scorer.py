"""Training, scoring, saving and loading the default."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.cqa.default.evidence import QUESTIONS_AT_ONCE, EvidenceBuilder
from models.cqa.default.explain import region_weights, word_weights
from models.cqa.default.features import FeatureReader, Features, id_number
from models.cqa.default.names import NameMatcher, picture_prompts
from models.cqa.default.network import EvidenceNetwork, cross_entropy
from models.cqa.default.probes import Probes
from models.cqa.default.questions import LabelledQuestions
from models.cqa.default.siglip_texts import embed_with_siglip
from models.cqa.default.titles import MIN_TITLES, TitleCorrection
from models.cqa.labels import CATEGORIES, EXPERTS, authors
from models.cqa.metrics import best_threshold
from models.cqa.scorer import Scorer, Scores
from models.cqa.text import question_texts
from models.devices import inference
from models.tensors import prefixed, under
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import MIN_STEPS, Trainer
from stores.tables import Table

FOLDS = 5
MAX_NETWORK_ROWS = 20_000  # the network learns nothing new from more questions


@dataclass
class QuestionCounts:
    """How many questions a run has learned from, and how many it has been given since. It is saved as `age`."""

    trained: int
    all_remembered: bool  # false if the probes learned from more questions than the run saves
    added: int = 0  # by updates
    unlearned: int = 0  # added or replaced since the probes were last fitted


class DefaultScorer(Scorer):
    """Scores each task's labels with a small network, from evidence that the training questions give."""

    reader: FeatureReader
    questions: LabelledQuestions | None = None  # a run of format 1 has none, and cannot be updated
    counts: QuestionCounts
    names: dict[str, NameMatcher]  # these three are by task
    builders: dict[str, EvidenceBuilder]
    networks: dict[str, EvidenceNetwork]
    title_correction: TitleCorrection | None = None
    threshold = 0.5  # for assigning a category

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        self.reader, features = FeatureReader.fit(train, self.config, self.resources)
        self._create_parts({task: picture_prompts(labels, self.reader) for task, labels in self.tasks.items()})
        validation_features = None if validation is None else self.reader.read(validation)
        all_questions = LabelledQuestions.of(train, features, self.tasks)
        self.questions = all_questions.latest()
        all_saved = len(self.questions) == all_questions.known_count
        self.counts = QuestionCounts(trained=len(train), all_remembered=all_saved)

        self.builders = {}
        for task, labels in self.tasks.items():
            trainer.say(f"{task}: fitting probes for {len(labels):,} labels")
            self.builders[task] = self._fit_builder(task, all_questions)
            train_batch = self._training_batch(task, train, features, all_questions)
            validation_batch = None
            if validation is not None and validation_features is not None:
                validation_batch = self._validation_batch(task, validation, validation_features)
            self._fit_network(task, train_batch, validation_batch, trainer)
            if task == CATEGORIES:
                self._fit_decision(train, train_batch, validation, validation_batch)

    def score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        features = self.reader.read(table)
        scores = {}
        for task, builder in self.builders.items():
            evidence = builder.build(features, self.names[task])
            batch = {"rows": np.arange(len(table)), "evidence": evidence, "has_picture": features.has_picture}
            scores[task] = self._score_task(task, table, batch)
            if explain:
                self._explain(task, table, features, scores[task])
        return scores

    def feature_sets(self) -> list[str]:
        return list(self.reader.picture_sets)

    def assign(self, scores: np.ndarray) -> np.ndarray:
        return self.tasks[CATEGORIES].assign(scores, self.threshold)

    def knows_askers(self, table: Table) -> list[bool | None]:
        if not self.config.history:
            return super().knows_askers(table)
        askers = authors(table)
        numbers = np.array([id_number(asker or "") for asker in askers])
        is_known = np.any([builder.participants.knows(numbers) for builder in self.builders.values()], axis=0)
        return [bool(known) if asker else None for asker, known in zip(askers, is_known, strict=True)]

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        assert self.questions is not None  # a run of format 1 is never saved again
        state, idf = self.reader.state()
        state |= {"pictures": self.questions.image_hashes, "age": asdict(self.counts), "threshold": self.threshold}
        tensors = prefixed("idf", idf) | prefixed("memory", self.questions.arrays())
        tensors |= prefixed("prompts", {task: names.prompts for task, names in self.names.items()})
        for task in self.tasks:
            tensors |= prefixed(f"{task} evidence", self.builders[task].probes.arrays())
            tensors |= prefixed(f"{task} ranker", self.networks[task].state_dict())
        if self.title_correction:
            tensors |= prefixed("titles", asdict(self.title_correction))
        return state, tensors

    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        self.reader = FeatureReader.restore(state, under("idf", arrays), self.config, self.resources)
        self.threshold = state["threshold"]
        self._create_parts(under("prompts", arrays))
        if title_arrays := under("titles", arrays):
            self.title_correction = TitleCorrection(**title_arrays)
        if question_arrays := under("memory", arrays):
            self.questions = LabelledQuestions.restore(state["pictures"], question_arrays)
            self.counts = QuestionCounts(**state["age"])

        self.builders = {}
        for task, network in self.networks.items():
            saved = under(f"{task} evidence", arrays)
            if self.questions is None:
                self.builders[task] = EvidenceBuilder.from_format_1(saved, self.reader.constants)
            else:
                self.builders[task] = EvidenceBuilder.of(Probes.restore(saved), self.questions, task, self.reader)
            weights = under(f"{task} ranker", tensors)
            if "picture.mean" not in weights:
                network.picture = None
            network.load_state_dict(weights)
            network.to(self.resources.device).eval()

    def _create_parts(self, prompts: dict[str, np.ndarray]) -> None:
        """Create each task's name matcher and its untrained network."""
        self.names = {}
        self.networks = {}
        for task, labels in self.tasks.items():
            self.names[task] = NameMatcher(labels, self.reader, prompts.get(task))
            self.networks[task] = EvidenceNetwork(len(labels), self.reader.constants, task == EXPERTS)

    def _fit_builder(self, task: str, questions: LabelledQuestions) -> EvidenceBuilder:
        """The probes learn from all the questions. Neighbours and history come from the latest."""
        probes = Probes.fit(questions, task, self.reader.constants)
        return EvidenceBuilder.of(probes, questions.latest(), task, self.reader)

    def _training_batch(self, task: str, table: Table, features: Features, questions: LabelledQuestions) -> Batch:
        """The labelled questions with out-of-fold evidence. Like a new question's, it never saw their own labels."""
        labelled = questions.labelled_rows(task)
        fold_size = math.ceil(len(labelled) / FOLDS)
        rows = np.random.default_rng(self.config.seed).permutation(labelled)[:MAX_NETWORK_ROWS]
        evidence = []
        for part in in_order(len(rows), fold_size):
            fold = rows[part]
            builder = self._fit_builder(task, questions.take(np.setdiff1d(labelled, fold)))
            evidence.append(builder.build(features.take(fold), self.names[task]))
        return self._labelled_batch(task, table, features, rows, np.concatenate(evidence))

    def _validation_batch(self, task: str, table: Table, features: Features) -> Batch | None:
        """The labelled questions of the validation part, or None if it has none."""
        rows = np.flatnonzero(self.tasks[task].matrix(table).any(1))
        if not len(rows):
            return None
        evidence = self.builders[task].build(features.take(rows), self.names[task])
        return self._labelled_batch(task, table, features, rows, evidence)

    def _labelled_batch(
        self, task: str, table: Table, features: Features, rows: np.ndarray, evidence: np.ndarray
    ) -> Batch:
        labels = self.tasks[task]
        part = table.take(rows)
        return {
            "rows": rows,
            "evidence": evidence,
            "has_picture": features.has_picture[rows],
            "truth": labels.matrix(part),
            "is_asker": labels.is_asker(part),
        }

    def _fit_network(self, task: str, train_batch: Batch, validation_batch: Batch | None, trainer: Trainer) -> None:
        network = self.networks[task]
        network.initialise(train_batch)
        count = len(train_batch["truth"])

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            return (_take(train_batch, rows) for rows in shuffled(count, self.config.batch_size, rng))

        def validate() -> float:
            """Minus the cross-entropy, which is steadier on a small validation part than F1 or MRR."""
            assert validation_batch is not None
            losses = []
            for batch in self._on_device(validation_batch):
                logits, _ = network(batch)
                losses.append(cross_entropy(logits, batch))
            return -torch.cat(losses).mean().item()

        trainer.fit(
            task,
            network,
            batches,
            network.loss,
            validate if validation_batch else None,
            steps=math.ceil(count / self.config.batch_size),
            least_steps=MIN_STEPS,
        )

    def _fit_decision(
        self, train: Table, train_batch: Batch, validation: Table | None, validation_batch: Batch | None
    ) -> None:
        """Fit what follows the network for categories: the title correction, and then the threshold."""
        logits, _ = self._run_network(CATEGORIES, train_batch)
        self.title_correction = None
        sample = self._title_sample(train, train_batch)
        truth = train_batch["truth"]
        columns = self.reader.siglip_columns
        prompts = self.names[CATEGORIES].prompts
        has_enough_titles = len(sample) >= MIN_TITLES and not truth[sample].all()
        if has_enough_titles and columns is not None and prompts is not None:
            titles = self._embed_titles(train, train_batch["rows"][sample])
            self.title_correction, logits[sample] = TitleCorrection.fit(
                titles, logits[sample], truth[sample], prompts[:, columns], self.reader.constants.penalties
            )

        scores = self._probabilities(CATEGORIES, logits)
        if validation is not None and validation_batch is not None:
            scores = np.vstack([scores, self._score_task(CATEGORIES, validation, validation_batch).labels])
            truth = np.vstack([truth, validation_batch["truth"]])
        self.threshold = best_threshold(self.tasks[CATEGORIES], scores, truth)

    def _title_sample(self, table: Table, batch: Batch) -> np.ndarray:
        """The places in the batch of the questions that the title correction learns from.

        They are chosen by the hashes of their ids, so the folds and the refit mostly share their embeddings.
        """
        ids = table.ids
        places = np.flatnonzero(batch["has_picture"])
        hashes = [id_number(ids[row]) for row in batch["rows"][places]]
        return places[np.argsort(hashes)[: self.config.siglip_titles]]

    def _score_task(self, task: str, table: Table, batch: Batch) -> Scores:
        """The scores of the table's rows that the batch holds."""
        logits, picture_weights = self._run_network(task, batch)
        has_picture = batch["has_picture"]
        if task == CATEGORIES and self.title_correction and has_picture.any():
            titles = self._embed_titles(table, batch["rows"][has_picture])
            logits[has_picture] = self.title_correction.corrected(titles, logits[has_picture])
        return Scores(self._probabilities(task, logits), picture_weights)

    def _embed_titles(self, table: Table, rows: np.ndarray) -> np.ndarray:
        return embed_with_siglip(question_texts(table.take(rows)).titles, self.resources)

    def _run_network(self, task: str, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The logits and the picture's weights."""
        with inference(self.resources.device, self.config.precision):
            outputs = [self.networks[task](part) for part in self._on_device(batch)]
        logits, picture_weights = zip(*outputs, strict=True)
        return torch.cat(logits).cpu().numpy(), torch.cat(picture_weights).cpu().numpy()

    def _probabilities(self, task: str, logits: np.ndarray) -> np.ndarray:
        return self.tasks[task].raise_parents(torch.from_numpy(logits).sigmoid().numpy())

    def _on_device(self, batch: Batch) -> Iterator[Batch]:
        """A large batch in parts that are small enough for the device."""
        parts = in_order(len(batch["evidence"]), QUESTIONS_AT_ONCE)
        return prefetch((_take(batch, rows) for rows in parts), self.resources.device)

    def _explain(self, task: str, table: Table, features: Features, scores: Scores) -> None:
        """Fill in the weights of words and regions, for the labels that score at least half as much as the best."""
        probes = self.builders[task].probes
        likely = scores.labels >= scores.labels.max(1, keepdims=True) / 2
        scores.words = word_weights(table, features, likely, probes, self.reader)
        if self.networks[task].picture is not None and features.has_picture.any():
            scores.regions = region_weights(table, likely, probes, self.reader)


def _take(batch: Batch, rows: np.ndarray) -> Batch:
    return {name: values[rows] for name, values in batch.items()}
