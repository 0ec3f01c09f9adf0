"""The default: linear probes and history as evidence, and a small network that weighs them."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.cqa.default.evidence import Evidence, fit_probes
from models.cqa.default.features import BLOCKS, FeatureReader, Features, number_of
from models.cqa.default.memory import Age, Memory
from models.cqa.default.names import Names, picture_prompts
from models.cqa.default.ranker import Ranker
from models.cqa.labels import CATEGORIES, EXPERTS, authors
from models.cqa.metrics import micro_f1
from models.cqa.scorer import Scorer, Scores
from models.cqa.text import question_texts, split
from models.devices import inference
from models.tensors import prefixed, under
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import MIN_STEPS, Trainer
from stores.tables import Table

FOLDS = 5
RANKER_ROWS = 20_000  # more teach the ranker nothing new
CHUNK = 1024  # questions whose evidence is gathered together
THRESHOLDS = np.arange(0.1, 0.625, 0.025)


class DefaultScorer(Scorer):
    """For each task, the evidence of the training questions and a ranker that weighs it."""

    reader: FeatureReader
    memory: Memory | None = None  # a run of format 1 has only its evidence, and cannot be updated
    age: Age
    names: dict[str, Names]
    evidence: dict[str, Evidence]
    rankers: dict[str, Ranker]
    threshold = 0.5

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        self.reader, features = FeatureReader.fit(train, self.config, self.resources)
        self._build({task: picture_prompts(labels, self.reader) for task, labels in self.tasks.items()})
        held_out = None if validation is None else self.reader.read(validation)
        whole = Memory.of(train, features, self.tasks)
        self.memory = whole.latest()
        self.age = Age(trained=len(train), all_remembered=len(self.memory) == whole.known_count)
        self.evidence = {}
        for task, labels in self.tasks.items():
            trainer.say(f"{task}: fitting probes for {len(labels):,} labels")
            self.evidence[task] = self._learn(task, whole, self.memory)
            rows, evidence = self._out_of_fold(task, features, whole)
            lessons = self._lessons(task, train, features, rows, evidence)
            checks = None
            if validation is not None and held_out and len(rows := np.flatnonzero(labels.matrix(validation).any(1))):
                evidence = self._gather(task, self.evidence[task], held_out.take(rows))
                checks = self._lessons(task, validation, held_out, rows, evidence)
            self._fit_ranker(task, lessons, checks, trainer)
            if task == CATEGORIES:
                self._choose_threshold([lessons, checks] if checks else [lessons])

    def score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        features = self.reader.read(table)
        found = {}
        for task in self.tasks:
            evidence = self._gather(task, self.evidence[task], features)
            found[task] = self._rank(task, {"evidence": evidence, "pictured": features.pictured})
            if explain:
                self._explain(task, table, features, found[task])
        return found

    def assign(self, scores: np.ndarray) -> np.ndarray:
        return self.tasks[CATEGORIES].assign(scores, self.threshold)

    def knows_askers(self, table: Table) -> list[bool | None]:
        if not self.config.history:
            return super().knows_askers(table)
        names = authors(table)
        numbers = np.array([number_of(name or "") for name in names])
        known = np.any([evidence.knows(numbers) for evidence in self.evidence.values()], axis=0)
        return [bool(found) if name else None for name, found in zip(names, known, strict=True)]

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state, idf = self.reader.state()
        tensors = prefixed("idf", idf)
        assert self.memory is not None  # a run of format 1 is never saved again
        state["pictures"], arrays = self.memory.state()
        state["age"] = asdict(self.age)
        tensors |= prefixed("memory", arrays)
        tensors |= prefixed("prompts", {task: names.prompts for task, names in self.names.items()})
        for task, evidence in self.evidence.items():
            tensors |= prefixed(f"{task} evidence", evidence.probes)
            tensors |= prefixed(f"{task} ranker", self.rankers[task].state_dict())
        return state | {"threshold": self.threshold}, tensors

    def restore(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        self.reader = FeatureReader.restore(state, under("idf", arrays), self.config, self.resources)
        self.threshold = state["threshold"]
        self._build(under("prompts", arrays))
        saved = {task: under(f"{task} evidence", arrays) for task in self.tasks}
        if remembered := under("memory", arrays):
            self.memory = Memory.restore(state["pictures"], remembered)
            self.age = Age(**state["age"])
            self.evidence = {
                task: Evidence.of(probes, self.memory, task, self.reader) for task, probes in saved.items()
            }
        else:
            self.evidence = {task: Evidence(**fields, search=None) for task, fields in saved.items()}
        for task, ranker in self.rankers.items():
            weights = under(f"{task} ranker", tensors)
            if "picture.mean" not in weights:
                ranker.picture = None
            ranker.load_state_dict(weights)
            ranker.to(self.resources.device).eval()

    def _build(self, prompts: dict[str, np.ndarray]) -> None:
        self.names = {task: Names(labels, self.reader, prompts.get(task)) for task, labels in self.tasks.items()}
        self.rankers = {
            task: Ranker(len(labels), self.reader.constants, can_leave=task == EXPERTS)
            for task, labels in self.tasks.items()
        }

    def _learn(self, task: str, whole: Memory, latest: Memory) -> Evidence:
        """The probes learn from all questions. Neighbours and history are the latest."""
        return Evidence.of(fit_probes(whole, task, self.reader.constants), latest, task, self.reader)

    def _gather(self, task: str, evidence: Evidence, questions: Features) -> np.ndarray:
        parts = in_order(len(questions.time), CHUNK)
        return np.concatenate(
            [evidence.about(questions.take(part), self.names[task], self.reader.constants) for part in parts]
        )

    def _out_of_fold(self, task: str, features: Features, whole: Memory) -> tuple[np.ndarray, np.ndarray]:
        """Labelled rows with evidence that never saw their labels, as a new question's will not have."""
        labelled = whole.labelled(task)
        order = np.random.default_rng(self.config.seed).permutation(labelled)
        size = -(-len(order) // FOLDS)
        order = order[:RANKER_ROWS]
        folds = [order[start : start + size] for start in range(0, len(order), size)]
        evidence = []
        for fold in folds:
            rest = whole.take(np.setdiff1d(labelled, fold))
            fitted = self._learn(task, rest, rest.latest())
            evidence.append(self._gather(task, fitted, features.take(fold)))
        return np.concatenate(folds), np.concatenate(evidence)

    def _lessons(self, task: str, table: Table, features: Features, rows: np.ndarray, evidence: np.ndarray) -> Batch:
        labels, part = self.tasks[task], table.take(rows)
        known = {"truth": labels.matrix(part), "askers": labels.askers(part)}
        return known | {"evidence": evidence, "pictured": features.pictured[rows]}

    def feature_sets(self) -> list[str]:
        return list(self.reader.picture_sets)

    def _fit_ranker(self, task: str, lessons: Batch, checks: Batch | None, trainer: Trainer) -> None:
        ranker, count, size = self.rankers[task], len(lessons["truth"]), self.config.batch_size
        ranker.initialise(lessons["evidence"], lessons["pictured"], lessons["truth"])

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            return (_take(lessons, rows) for rows in shuffled(count, size, rng))

        def validate() -> float:
            """Minus the cross-entropy, which is steadier on a small part than F1 or MRR."""
            assert checks is not None
            return -torch.cat([ranker.error(ranker(batch)[0], batch) for batch in self._chunks(checks)]).mean().item()

        scorer = validate if checks else None
        trainer.fit(task, ranker, batches, ranker.loss, scorer, steps=-(-count // size), least_steps=MIN_STEPS)

    def _choose_threshold(self, parts: list[Batch]) -> None:
        scores = np.concatenate([self._rank(CATEGORIES, part).labels for part in parts])
        truth, labels = np.concatenate([part["truth"] for part in parts]), self.tasks[CATEGORIES]
        # Where several are as good, the one nearest to a half.
        best = max(THRESHOLDS, key=lambda cut: (micro_f1(labels.assign(scores, cut), truth), -abs(cut - 0.5)))
        self.threshold = round(float(best), 3)

    def _chunks(self, whole: Batch) -> Iterator[Batch]:
        parts = in_order(len(whole["evidence"]), CHUNK)
        return prefetch((_take(whole, rows) for rows in parts), self.resources.device)

    def _rank(self, task: str, whole: Batch) -> Scores:
        with inference(self.resources.device, self.config.precision):
            logits, weights = map(torch.cat, zip(*map(self.rankers[task], self._chunks(whole)), strict=True))
        return Scores(self.tasks[task].raise_parents(logits.sigmoid().cpu().numpy()), weights.cpu().numpy())

    def _explain(self, task: str, table: Table, features: Features, scores: Scores) -> None:
        """What each word and region adds to the probes' scores for the likeliest labels."""
        evidence, chosen = self.evidence[task], scores.labels >= scores.labels.max(1, keepdims=True) / 2
        texts = [split(text) for text in question_texts(table)[1]]
        scores.words = np.zeros((len(table), max(map(len, texts))))
        for row, words in enumerate(texts):
            gains = features.words[row].toarray()[0] * evidence.word_probes[0, :-1][:, chosen[row]].sum(1)
            gains = np.append(gains, 0)  # for the -1 of an unknown word
            added = np.sum([gains[self.reader.columns(block, words)] for block in BLOCKS], axis=0)
            scores.words[row, : len(words)] = added.clip(0)
        start = 0
        for name, channels in self.reader.picture_sets.items():
            if (
                self.rankers[task].picture
                and features.pictured.any()
                and len((bank := self.resources.pictures.bank(name, table)).shape) > 1
            ):
                maps = bank.gather(bank.rows).flatten(1, -2).float().cpu().numpy()
                weights = chosen @ evidence.picture_probes[0, start : start + channels].T
                scores.regions = np.einsum("qrc,qc->qr", maps, weights).clip(0)
            start += channels


def _take(whole: Batch, rows: np.ndarray) -> Batch:
    return {name: values[rows] for name, values in whole.items()}
