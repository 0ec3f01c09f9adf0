"""Training and scoring with the paper's networks, in the three stages of its section 5.4."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.cqa.config import NETWORKS
from models.cqa.labels import CATEGORIES
from models.cqa.metrics import expert_metrics, micro_f1
from models.cqa.paper.fusion import Encoded
from models.cqa.paper.inputs import Inputs
from models.cqa.paper.network import CANDIDATES, MatchingNetwork, TaskNetwork, TextCnn
from models.cqa.scorer import Scorer, Scores
from models.cqa.text import question_texts, split
from models.devices import inference
from models.tensors import prefixed, under
from models.text.words import Vocabulary
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import Table

REGIONS = "resnet50"
MIRRORED_REGIONS = "resnet50-flip"
MAX_VOCABULARY = 200_000
FINE_TUNING_RATE = 0.1  # the share of the learning rate that stage 3 uses


class TaskData(NamedTuple):
    """The training or the validation questions, with their true labels for one task."""

    inputs: Inputs
    truth: np.ndarray  # (questions, labels)

    @property
    def labelled_rows(self) -> np.ndarray:
        return np.flatnonzero(self.truth.any(1))


class PaperScorer(Scorer):
    """Scores each task's labels with its own network."""

    revision = 2  # of the networks; runs of release 0.1.0 have 1
    vocabulary: Vocabulary
    channels: dict[str, int]  # of a region, by task; 0 where no training question had a picture
    networks: dict[str, TaskNetwork]

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        variant = NETWORKS[self.config.variant]
        texts = self._words(train)
        self.vocabulary = Vocabulary.build(texts if variant.text else [], min_count=2, max_size=MAX_VOCABULARY)
        banks = [self.resources.pictures.bank(name, train) for name in self._training_feature_sets(train)]
        inputs = Inputs(self.vocabulary.encode(texts, self.config.length), banks)
        truths = {task: labels.matrix(train) for task, labels in self.tasks.items()}
        self.channels = {}
        for task, truth in truths.items():
            has_labelled_picture = truth[inputs.has_picture].any()
            self.channels[task] = banks[0].shape[-1] if has_labelled_picture else 0
        validation_inputs = None if validation is None else self._inputs(validation)

        matching = None
        if variant.matching and inputs.has_picture.sum() >= CANDIDATES:
            matching = self._fit_matching(inputs, validation_inputs, trainer)
        self._create_networks()
        for task, labels in self.tasks.items():
            validation_data = None
            if validation is not None and validation_inputs is not None:
                validation_data = TaskData(validation_inputs, labels.matrix(validation))
            self._fit_task(task, TaskData(inputs, truths[task]), validation_data, matching, trainer)

    def score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        inputs = self._inputs(table)
        with inference(self.resources.device, self.config.precision):
            return {task: self._score_task(task, inputs, np.arange(len(table)), explain) for task in self.tasks}

    def feature_sets(self) -> list[str]:
        """The mirrored maps are read in training only."""
        return [REGIONS] if any(self.channels.values()) else []

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        tensors: dict[str, Any] = {}
        for task, network in self.networks.items():
            tensors |= prefixed(task, network.state_dict())
        return {"words": self.vocabulary.words, "channels": self.channels, "revision": self.revision}, tensors

    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.vocabulary = Vocabulary(state["words"])
        self.channels = state["channels"]
        self.revision = state.get("revision", 1)
        self._create_networks()
        for task, network in self.networks.items():
            weights = under(task, tensors)
            reached_stage_2 = "halve.weight" in weights
            if reached_stage_2:
                network.add_matching_text(TextCnn(len(self.vocabulary), self.config.embedding, self.config.filters))
            if self.revision == 1:
                network.load_revision_1(weights)
            else:
                network.load_state_dict(weights)
            network.to(self.resources.device).eval()

    def _create_networks(self) -> None:
        self.networks = {
            task: TaskNetwork(self.config, labels, len(self.vocabulary), self.channels[task])
            for task, labels in self.tasks.items()
        }

    def _training_feature_sets(self, train: Table) -> list[str]:
        variant = NETWORKS[self.config.variant]
        if variant.pictures and self.config.pictures and train.has_images:
            can_mirror = MIRRORED_REGIONS in self.resources.pictures.recipes
            return [REGIONS, MIRRORED_REGIONS] if can_mirror else [REGIONS]
        if not variant.text:
            raise InputError("There are no pictures to train on, and image-only reads nothing else. Use text-only.")
        return []

    def _words(self, table: Table) -> list[list[str]]:
        return [split(text)[: self.config.length] for text in question_texts(table).wholes]

    def _inputs(self, table: Table) -> Inputs:
        """The inputs for scoring, in which no picture is mirrored."""
        reads_pictures = any(self.channels.values()) and table.has_images
        banks = [self.resources.pictures.bank(REGIONS, table)] if reads_pictures else []
        return Inputs(self.vocabulary.encode(self._words(table), self.config.length), banks)

    def _fit_task(
        self,
        task: str,
        train: TaskData,
        validation: TaskData | None,
        matching: MatchingNetwork | None,
        trainer: Trainer,
    ) -> None:
        """Train one task's network through the stages that the variant has."""
        network = self.networks[task]
        network.start_at_base_rates(train.truth[train.labelled_rows])
        self._fit_stage(task, 1, train, validation, trainer)
        if matching is None:
            return
        network.add_matching_text(copy.deepcopy(matching.text))
        self._fit_stage(task, 2, train, validation, trainer)
        if NETWORKS[self.config.variant].fine_tuning:
            network.text.requires_grad_(True)
            self._fit_stage(task, 3, train, validation, trainer)

    def _fit_stage(self, task: str, stage: int, train: TaskData, validation: TaskData | None, trainer: Trainer) -> None:
        """Questions that have none of the task's labels are skipped."""
        network = self.networks[task]
        labelled = train.labelled_rows

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            parts = (labelled[part] for part in shuffled(len(labelled), self.config.batch_size, rng))
            for batch in train.inputs.batches(parts, rng):
                yield batch | {"truth": train.truth[batch["rows"]]}

        def loss(batch: Batch) -> Tensor:
            return F.binary_cross_entropy_with_logits(network(batch).logits, batch["truth"].float())

        def validate() -> float:
            assert validation is not None
            rows = validation.labelled_rows
            scores = self._score_task(task, validation.inputs, rows).labels
            if task == CATEGORIES:
                return micro_f1(self.assign(scores), validation.truth[rows])
            return expert_metrics(scores, validation.truth[rows])["mrr"]

        can_validate = validation is not None and validation.truth.any()
        trainer.fit(
            f"{task} stage {stage}",
            network,
            batches,
            loss,
            validate if can_validate else None,
            learning_rate=self.config.learning_rate * (FINE_TUNING_RATE if stage == 3 else 1),
            steps=math.ceil(len(labelled) / self.config.batch_size),
        )

    def _fit_matching(self, train: Inputs, validation: Inputs | None, trainer: Trainer) -> MatchingNetwork:
        network = MatchingNetwork(self.config, len(self.vocabulary), train.banks[0].shape[-1])

        def batches(inputs: Inputs, rng: np.random.Generator) -> Iterator[Batch]:
            rows = np.flatnonzero(inputs.has_picture)
            parts = (rows[part] for part in shuffled(len(rows), self.config.matching_batch_size, rng))
            for batch in inputs.batches(parts, rng):
                yield batch | {"words": batch["words"][batch["picture_rows"]]}  # in the order of the pictures

        def loss(batch: Batch) -> Tensor:
            true_log_probabilities = network(batch).log_softmax(2)[..., 0]  # (directions, B)
            return -true_log_probabilities.mean(1).sum()  # the losses of the two directions are added unscaled

        def validate() -> float:
            """The mean probability of the true candidate."""
            assert validation is not None
            on_device = prefetch(batches(validation, np.random.default_rng(0)), trainer.device)
            true_probabilities = [network(batch).softmax(2)[..., 0] for batch in on_device]
            return torch.cat(true_probabilities, 1).mean().item()

        can_validate = validation is not None and validation.has_picture.sum() >= 2
        trainer.fit("matching", network, lambda rng: batches(train, rng), loss, validate if can_validate else None)
        return network

    def _score_task(self, task: str, inputs: Inputs, rows: np.ndarray, explain: bool = False) -> Scores:
        network = self.networks[task]
        parts = in_order(len(rows), self.config.batch_size)
        batches = prefetch(inputs.batches(rows[part] for part in parts), self.resources.device)
        fields: dict[str, np.ndarray] = {}  # of Scores; a batch that lacks one leaves zeros there
        for batch, part in zip(batches, parts, strict=True):
            logits, fused, encoded = network(batch)
            outputs = {"labels": logits.sigmoid(), "picture_weight": fused.picture_weight}
            if explain and network.reads_text:
                outputs["words"] = self._word_weights(encoded)
            if explain and encoded.has_picture.any():
                outputs["regions"] = fused.regions
            for name, values in outputs.items():
                if values is None:
                    continue
                if name not in fields:
                    fields[name] = np.zeros((len(rows), *values.shape[1:]), dtype=np.float32)
                fields[name][part] = values.float().cpu().numpy()
        return Scores(**fields)

    def _word_weights(self, encoded: Encoded) -> Tensor:
        """(B, length). The CNN has no attention, so a word's weight is the sum of the filters that peak at it."""
        peaks, places = encoded.phrases.float().max(1)
        return peaks.new_zeros(len(peaks), self.config.length).scatter_add(1, places, peaks)
