"""Training and scoring with the paper's networks, in the three stages of its section 5.4."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.cqa.config import NETWORKS
from models.cqa.labels import CATEGORIES
from models.cqa.metrics import expert_metrics, micro_f1
from models.cqa.paper.network import CANDIDATES, MatchingNetwork, TaskNetwork, TextCnn
from models.cqa.scorer import Scorer, Scores
from models.cqa.text import question_texts, split
from models.devices import inference
from models.pictures.bank import ImageBank
from models.tensors import prefixed, under
from models.text.words import PAD, UNKNOWN, Vocabulary
from models.training.loader import Batch, in_order, prefetch, shuffled, to_device
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import Table

REGIONS, MIRRORED = "resnet50", "resnet50-flip"
MAX_VOCABULARY = 200_000
FINE_TUNING_RATE = 0.1  # of the learning rate


class Questions:
    """A table as word numbers and pictures, served in batches."""

    def __init__(self, words: np.ndarray, banks: Sequence[ImageBank]) -> None:
        self.words = words
        self.words[self.words[:, 0] == PAD, 0] = UNKNOWN  # an empty text still has a word to attend to
        self.banks = banks  # none, the pictures, or the pictures and their mirror images
        self.pictured = banks[0].rows >= 0 if banks else np.zeros(len(words), dtype=bool)

    def batches(self, rows: Iterable[np.ndarray], rng: np.random.Generator | None = None) -> Iterator[Batch]:
        """With `rng`, each picture is mirrored half of the time."""
        for part in rows:
            words, pictured = self.words[part], self.pictured[part]
            batch: Batch = {"rows": part, "words": words[:, : (words != PAD).sum(1).max()], "pictured": pictured}
            if len(places := np.flatnonzero(pictured)):
                sides = rng.integers(len(self.banks), size=len(places)) if rng else np.zeros_like(places)
                groups = [(bank, places[sides == side]) for side, bank in enumerate(self.banks)]
                maps = [bank.gather(bank.rows[part[group]]) for bank, group in groups if len(group)]
                if len(maps) > 1:  # one set may be held on the GPU while the other is not
                    maps = [torch.cat([to_device(found, self.banks[0].device) for found in maps])]
                batch["regions"] = maps[0].flatten(1, -2)
                batch["picture_rows"] = np.concatenate([group for _, group in groups])
            yield batch


class PaperScorer(Scorer):
    """One network for each task."""

    revision = 2  # of the networks; runs of release 0.1.0 have 1
    vocabulary: Vocabulary
    channels: dict[str, int]  # of a region, by task; 0 where no training question had a picture
    networks: dict[str, TaskNetwork]

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        variant = NETWORKS[self.config.variant]
        texts = self._words(train)
        self.vocabulary = Vocabulary.build(texts if variant.text else [], min_count=2, max_size=MAX_VOCABULARY)
        sets = [REGIONS] if variant.pictures and self.config.pictures and train.has_images else []
        if sets and MIRRORED in self.resources.pictures.recipes:
            sets.append(MIRRORED)
        if not sets and not variant.text:
            raise InputError("There are no pictures to train on, and image-only reads nothing else. Use text-only.")
        banks = [self.resources.pictures.bank(name, train) for name in sets]
        questions = Questions(self.vocabulary.encode(texts, self.config.length), banks)
        truths = {task: labels.matrix(train) for task, labels in self.tasks.items()}
        self.channels = {task: banks[0].shape[-1] if truths[task][questions.pictured].any() else 0 for task in truths}
        held_out = None if validation is None else self._questions(validation)

        matching = None
        if variant.matching and questions.pictured.sum() >= CANDIDATES:
            matching = self._fit_matching(questions, held_out, trainer)
        self._build()
        for task, network in self.networks.items():
            truth = truths[task]
            check = None if validation is None or held_out is None else (held_out, self.tasks[task].matrix(validation))
            network.start_at_base_rates(truth[truth.any(1)])
            self._fit_stage(task, 1, (questions, truth), check, trainer)
            if matching is not None:
                network.ground(copy.deepcopy(matching.text))
                self._fit_stage(task, 2, (questions, truth), check, trainer)
                if variant.fine_tuning:
                    network.text.requires_grad_(True)
                    self._fit_stage(task, 3, (questions, truth), check, trainer)

    def score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        questions, rows = self._questions(table), np.arange(len(table))
        with inference(self.resources.device, self.config.precision):
            return {task: self._score(task, questions, rows, explain) for task in self.tasks}

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        tensors: dict[str, Any] = {}
        for task, network in self.networks.items():
            tensors |= prefixed(task, network.state_dict())
        return {"words": self.vocabulary.words, "channels": self.channels, "revision": self.revision}, tensors

    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.vocabulary, self.channels = Vocabulary(state["words"]), state["channels"]
        self.revision = state.get("revision", 1)
        self._build()
        for task, network in self.networks.items():
            weights = under(task, tensors)
            if "halve.weight" in weights:
                network.ground(TextCnn(len(self.vocabulary), self.config.embedding, self.config.filters))
            if self.revision == 1:
                network.load_revision_1(weights)
            else:
                network.load_state_dict(weights)
            network.to(self.resources.device).eval()

    def feature_sets(self) -> list[str]:
        """The mirrored maps are read in training only."""
        return [REGIONS] if any(self.channels.values()) else []

    def _build(self) -> None:
        self.networks = {
            task: TaskNetwork(self.config, labels, len(self.vocabulary), self.channels[task])
            for task, labels in self.tasks.items()
        }

    def _words(self, table: Table) -> list[list[str]]:
        return [split(text)[: self.config.length] for text in question_texts(table)[1]]

    def _questions(self, table: Table) -> Questions:
        banks = (
            [self.resources.pictures.bank(REGIONS, table)] if any(self.channels.values()) and table.has_images else []
        )
        return Questions(self.vocabulary.encode(self._words(table), self.config.length), banks)

    def _fit_stage(
        self,
        task: str,
        stage: int,
        train: tuple[Questions, np.ndarray],
        validation: tuple[Questions, np.ndarray] | None,
        trainer: Trainer,
    ) -> None:
        """Each part is its questions and their true labels. A question with no label teaches nothing."""
        (questions, truth), network, size = train, self.networks[task], self.config.batch_size
        labelled = np.flatnonzero(truth.any(1))

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            for batch in questions.batches((labelled[part] for part in shuffled(len(labelled), size, rng)), rng):
                yield batch | {"truth": truth[batch["rows"]]}

        def loss(batch: Batch) -> Tensor:
            return F.binary_cross_entropy_with_logits(network(batch)[0], batch["truth"].float())

        def validate() -> float:
            assert validation is not None
            rows = np.flatnonzero(validation[1].any(1))
            scores, true = self._score(task, validation[0], rows).labels, validation[1][rows]
            return micro_f1(self.assign(scores), true) if task == CATEGORIES else expert_metrics(scores, true)["mrr"]

        trainer.fit(
            f"{task} stage {stage}",
            network,
            batches,
            loss,
            validate if validation and validation[1].any() else None,
            learning_rate=self.config.learning_rate * (FINE_TUNING_RATE if stage == 3 else 1),
            steps=-(-len(labelled) // size),
        )

    def _fit_matching(self, questions: Questions, held_out: Questions | None, trainer: Trainer) -> MatchingNetwork:
        network = MatchingNetwork(self.config, len(self.vocabulary), questions.banks[0].shape[-1])

        def batches(source: Questions, rng: np.random.Generator) -> Iterator[Batch]:
            rows = np.flatnonzero(source.pictured)
            parts = (rows[part] for part in shuffled(len(rows), self.config.matching_batch_size, rng))
            for batch in source.batches(parts, rng):
                yield batch | {"words": batch["words"][batch["picture_rows"]]}  # in the pictures' order

        def loss(batch: Batch) -> Tensor:
            return -network(batch).log_softmax(2)[..., 0].mean(1).sum()  # the two losses, unscaled

        def validate() -> float:
            """The mean probability of the true candidate."""
            assert held_out is not None
            source = prefetch(batches(held_out, np.random.default_rng(0)), trainer.device)
            return torch.cat([network(batch).softmax(2)[..., 0] for batch in source], 1).mean().item()

        can_validate = held_out is not None and held_out.pictured.sum() >= 2
        trainer.fit("matching", network, lambda rng: batches(questions, rng), loss, validate if can_validate else None)
        return network

    def _score(self, task: str, questions: Questions, rows: np.ndarray, explain: bool = False) -> Scores:
        network = self.networks[task]
        scores = Scores(np.zeros((len(rows), len(self.tasks[task])), dtype=np.float32))
        parts = in_order(len(rows), self.config.batch_size)
        batches = prefetch(questions.batches(rows[part] for part in parts), self.resources.device)
        for batch, part in zip(batches, parts, strict=True):
            logits, fused, encoded = network(batch)
            found = {"labels": logits.sigmoid(), "picture_weight": fused.picture_weight}
            if explain and network.reads_text:
                # The CNN has no attention; a word counts by the filters that peak at it.
                peaks, places = encoded.phrases.float().max(1)
                found["words"] = peaks.new_zeros(len(part), self.config.length).scatter_add(1, places, peaks)
            if explain and encoded.pictured.any():
                found["regions"] = fused.regions
            for name, values in found.items():
                if values is not None:
                    if getattr(scores, name) is None:
                        setattr(scores, name, np.zeros((len(rows), *values.shape[1:]), dtype=np.float32))
                    getattr(scores, name)[part] = values.float().cpu().numpy()
        return scores
