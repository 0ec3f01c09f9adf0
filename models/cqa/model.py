"""CQA as the shared commands see it: choose the labels, train a scorer, measure it and predict."""

from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from models.base import Model
from models.cqa.config import CHANCE, CqaConfig, configure
from models.cqa.default.scorer import DefaultScorer
from models.cqa.labels import CATEGORIES, COLUMNS, EXPERTS, Labels, choose_tasks, labels_of
from models.cqa.metrics import best_first, category_metrics, expert_metrics
from models.cqa.paper.scorer import PaperScorer
from models.cqa.scorer import Chance, Scorer, Scores
from models.cqa.text import question_texts, split
from models.runs.results import Evaluation, Example
from models.training.loader import in_order
from models.training.loop import Trainer
from stores.tables import Table

ROWS_AT_ONCE = 8192
EXAMPLE_WORDS, EXAMPLE_EXPERTS = 80, 3
MARKS = {CATEGORIES: "", EXPERTS: "@"}  # the report shows both in one list


class Cqa(Model[CqaConfig]):
    kind = "questions"
    configure = staticmethod(configure)

    scorer: Scorer

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        self._build(choose_tasks(train, self.config))
        self.scorer.fit(train, validation, trainer)

    def learned_rows(self, train: Table) -> np.ndarray:
        return train.row_numbers()[self._labelled(train)]

    @staticmethod
    def combine(folds: list[Evaluation]) -> Evaluation:
        combined = Model.combine(folds)
        for task in COLUMNS.keys() & combined.counts.keys():  # how many labels there are, which does not add up
            combined.counts[task] = max(fold.counts.get(task, 0) for fold in folds)
        return combined

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        result = Evaluation({}, counts={"questions": len(table)})
        parts = [self._score(table.take(rows)) for rows in in_order(len(table), ROWS_AT_ONCE)]
        for task, column in COLUMNS.items():
            given = sum(map(bool, labels_of(task, table)))
            if task in self.scorer.tasks:
                self._measure(task, table, np.concatenate([part[task].labels for part in parts]), given, result)
            elif given and self.config.tasks == "both":
                result.notes.append(f"The run has no {task}: too few training questions had common {column}.")
        if examples:
            # Questions with labels and a picture have the most to show.
            rows = np.lexsort((np.array([value is None for value in table.image_hashes]), ~self._labelled(table)))[
                :examples
            ]
            result.examples = self._examples(table.take(rows))
        return result

    def predict(self, table: Table, top: int) -> list[dict[str, Any]]:
        parts = (table.take(rows) for rows in in_order(len(table), ROWS_AT_ONCE))
        return [row for part in parts for row in self._rows(part, self._score(part), top)]

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state, tensors = self.scorer.state()
        return {"labels": [asdict(labels) for labels in self.scorer.tasks.values()], **state}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._build({labels["task"]: Labels(**labels) for labels in vocabulary["labels"]})
        self.scorer.restore(vocabulary, tensors)

    def _build(self, tasks: dict[str, Labels]) -> None:
        variant = self.config.variant
        kind = Chance if variant in CHANCE else PaperScorer if variant else DefaultScorer
        self.scorer = kind(self.config, self.resources, tasks)

    def _labelled(self, table: Table) -> np.ndarray:
        return np.any([labels.matrix(table).any(1) for labels in self.scorer.tasks.values()], axis=0)

    def _score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        found = self.scorer.score(table, explain)
        for task, scores in found.items():
            scores.labels[self.scorer.tasks[task].askers(table)] = -np.inf
        return found

    def _measure(self, task: str, table: Table, scores: np.ndarray, given: int, result: Evaluation) -> None:
        """Add one task's figures, over the questions that have one of its labels. `given` have any label."""
        labels = self.scorer.tasks[task]
        truth = labels.matrix(table)
        scored = truth.any(1)
        result.counts |= {task: len(labels), f"scored for {task}": int(scored.sum())}
        if unknown := given - int(scored.sum()):
            which = "categories too rare to learn" if task == CATEGORIES else "answerers outside the pool of experts"
            result.counts[f"left out for {task}"] = unknown
            result.notes.append(f"The questions left out for {task} have only {which}.")
        if not scored.any():
            result.notes.append(f"No question here has known {COLUMNS[task]}, so {task} cannot be scored.")
            return
        frequency = np.where(labels.askers(table), -np.inf, np.array(labels.counts, dtype=np.float32))[scored]
        scores, truth = scores[scored], truth[scored]
        baseline = result.baselines.setdefault("most frequent", {})
        if task == CATEGORIES:
            result.metrics |= category_metrics(scores, self.scorer.assign(scores), truth)
            baseline |= category_metrics(frequency, labels.assign(frequency, np.inf), truth)
        else:
            result.metrics |= expert_metrics(scores, truth)
            baseline |= expert_metrics(frequency, truth)

    def _rows(self, table: Table, found: dict[str, Scores], top: int) -> list[dict[str, Any]]:
        weights = next(iter(found.values())).picture_weight
        rows: list[dict[str, Any]] = [{"question_id": value} for value in table.ids]
        for task, scores_column in ((CATEGORIES, "category_scores"), (EXPERTS, "expert_scores")):
            if task not in found:
                rows = [row | {task: [], scores_column: []} for row in rows]
                continue
            labels = self.scorer.tasks[task]
            scores, names = labels.raise_parents(found[task].labels), labels.names  # the paper's are flat
            allowed = self.scorer.assign(scores) if task == CATEGORIES else np.isfinite(scores)
            for row, values, mask, order in zip(rows, scores, allowed, best_first(scores), strict=True):
                chosen = order[mask[order]][: top if task == EXPERTS else None]
                row[task] = [names[label] for label in chosen]
                row[scores_column] = [round(value, 4) for value in values[chosen].tolist()]
        for number, row in enumerate(rows):
            row["picture_weight"] = None if weights is None else round(float(weights[number]), 4)
        return rows

    def _examples(self, table: Table) -> list[Example]:
        found = self._score(table, explain=True)
        shown, texts = next(iter(found.values())), question_texts(table)[1]
        truths = {task: labels_of(task, table) for task in found}
        examples = []
        for number, row in enumerate(self._rows(table, found, EXAMPLE_EXPERTS)):
            words = split(texts[number])[: min(EXAMPLE_WORDS, self.config.length)]
            picture, weight = table.image_hashes[number], row["picture_weight"]
            examples.append(
                Example(
                    row["question_id"],
                    words,
                    predicted=[MARKS[task] + name for task in found for name in row[task]],
                    truth=[MARKS[task] + name for task in found for name in truths[task][number]],
                    word_weights=None if shown.words is None else shown.words[number, : len(words)].tolist(),
                    image_hash=picture,
                    region_weights=shown.regions[number].tolist() if picture and shown.regions is not None else None,
                    text=texts[number],
                    caption=f"picture weight {weight:.2f}" if picture and weight is not None else "",
                )
            )
        return examples
