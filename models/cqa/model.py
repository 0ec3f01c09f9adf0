"""CQA as the shared commands see it: choose the labels, train a scorer, measure it and predict."""

from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from models.base import Model
from models.cqa.activity import Activity
from models.cqa.config import CHANCE, CqaConfig, configure
from models.cqa.default.scorer import DefaultScorer
from models.cqa.default.update import update
from models.cqa.labels import CATEGORIES, COLUMNS, EXPERTS, Labels, choose_tasks, known_rows, labels_of
from models.cqa.metrics import best_first, by_category, category_ratios, expert_ratios, pooled_by_category
from models.cqa.paper.scorer import PaperScorer
from models.cqa.scorer import Chance, Scorer, Scores
from models.cqa.text import question_texts, split
from models.metrics import Ratios
from models.runs.calibration import require_numbers
from models.runs.predictions import PLACES, UNLISTED, Predictions
from models.runs.results import MODEL, Evaluation, Example
from models.tensors import prefixed, under
from models.training.loader import in_order
from models.training.loop import Trainer
from stores.tables import Table

ROWS_AT_ONCE = 8192
EXAMPLE_WORDS, EXAMPLE_EXPERTS = 80, 3
MARKS = {CATEGORIES: "", EXPERTS: "@"}  # the report shows both in one list
SCORE_COLUMNS = {CATEGORIES: "category_scores", EXPERTS: "expert_scores"}
HEADLINES = {CATEGORIES: ("micro_f1", "exact_match"), EXPERTS: ("mrr",)}
BASELINE = "most frequent"
TOP = 5  # experts that count as predicted, as under `predict` by default


class Cqa(Model[CqaConfig]):
    """Assigns a question's categories, and ranks the users likely to answer it."""

    kind = "questions"
    configure = staticmethod(configure)

    scorer: Scorer
    activity: Activity | None = None  # in a run that ranks experts, from format 2

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        self._build(choose_tasks(train, self.config))
        self.scorer.fit(train, validation, trainer)
        self.activity = None
        if experts := self.scorer.tasks.get(EXPERTS):
            self.activity = Activity.of([train] if validation is None else [train, validation], experts)

    def feature_sets(self) -> list[str]:
        return self.scorer.feature_sets()

    def learned_rows(self, train: Table) -> np.ndarray:
        return train.row_numbers()[self._labelled(train)]

    @staticmethod
    def combine(folds: list[Evaluation]) -> Evaluation:
        combined = Model.combine(folds)
        for task in COLUMNS.keys() & combined.counts.keys():  # how many labels there are, which does not add up
            combined.counts[task] = max(fold.counts.get(task, 0) for fold in folds)
        combined.categories = pooled_by_category([fold.categories for fold in folds])
        combined.dropped = {name: count for fold in folds for name, count in fold.dropped.items()}
        return combined

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        parts = [self._score(table.take(rows)) for rows in in_order(len(table), ROWS_AT_ONCE)]
        scores = {task: np.concatenate([part[task].labels for part in parts]) for task in self.scorer.tasks}
        result = Evaluation.of(self._ratios(table, scores))
        result.counts["questions"] = len(table)
        for task, column in COLUMNS.items():
            if task in scores:
                self._describe(task, table, scores[task], result)
            elif any(labels_of(task, table)) and self.config.tasks == "both":
                result.notes.append(f"The run has no {task}: too few training questions had common {column}.")
        if examples:
            # Questions with labels and a picture have the most to show.
            rows = np.lexsort((np.array([value is None for value in table.image_hashes]), ~self._labelled(table)))[
                :examples
            ]
            result.examples = self._examples(table.take(rows))
        return result

    def predict(self, table: Table, top: int, exclude: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        parts = (table.take(rows) for rows in in_order(len(table), ROWS_AT_ONCE))
        return [row for part in parts for row in self._rows(part, self._score(part), top, exclude)]

    @property
    def can_update(self) -> bool:
        """The paper's networks hold all that they know in their weights, and format 1 kept too little."""
        return isinstance(self.scorer, DefaultScorer) and self.scorer.memory is not None

    def update(self, table: Table) -> list[str]:
        assert isinstance(self.scorer, DefaultScorer)
        due = update(self.scorer, table)
        if EXPERTS in self.scorer.tasks and (memory := self.scorer.memory):
            known = memory.known[EXPERTS]
            self.activity = Activity.from_answers(memory.asked[known], memory.truth[EXPERTS][known].any(1))
        return due

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state, tensors = self.scorer.state()
        if self.activity:
            tensors |= prefixed("activity", asdict(self.activity))
        return {"labels": [asdict(labels) for labels in self.scorer.tasks.values()], **state}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._build({labels["task"]: Labels(**labels) for labels in vocabulary["labels"]})
        self.scorer.restore(vocabulary, tensors)
        if arrays := under("activity", tensors):
            self.activity = Activity(**{name: values.numpy() for name, values in arrays.items()})

    def _build(self, tasks: dict[str, Labels]) -> None:
        variant = self.config.variant
        kind = Chance if variant in CHANCE else PaperScorer if variant else DefaultScorer
        self.scorer = kind(self.config, self.resources, tasks)

    def _labelled(self, table: Table) -> np.ndarray:
        return np.any([labels.matrix(table).any(1) for labels in self.scorer.tasks.values()], axis=0)

    def _score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        found = self.scorer.score(table, explain)
        for task, scores in found.items():
            require_numbers(scores.labels)  # or it would merely assign nothing
            scores.labels[self.scorer.tasks[task].askers(table)] = UNLISTED
        return found

    def _unconditional(self, task: str, table: Table, scores: np.ndarray) -> np.ndarray:
        """A network scores an expert given that some expert answers. This counts the chance that none does."""
        if task != EXPERTS or not self.activity:
            return scores
        return scores * self.activity.chances(table)[:, None]

    def _ratios(self, table: Table, scores: dict[str, np.ndarray]) -> dict[str, Ratios]:
        """Each task's metrics are over the questions that have one of its labels."""
        own: Ratios = {}
        baseline: Ratios = {}
        for task, labels in self.scorer.tasks.items():
            truth = labels.matrix(table)
            if not truth.any():
                continue
            frequency = np.where(labels.askers(table), -np.inf, np.array(labels.counts, dtype=np.float32))
            if task == CATEGORIES:
                own |= category_ratios(scores[task], self.scorer.assign(scores[task]), truth)
                baseline |= category_ratios(frequency, labels.assign(frequency, np.inf), truth)
            else:
                own |= expert_ratios(scores[task], truth)
                baseline |= expert_ratios(frequency, truth)
        return {MODEL: own, BASELINE: baseline} if own else {MODEL: own}

    def _describe(self, task: str, table: Table, scores: np.ndarray, result: Evaluation) -> None:
        """Add all of one task's results but its metrics."""
        labels = self.scorer.tasks[task]
        truth = labels.matrix(table)
        scored = truth.any(1)
        given = sum(map(bool, labels_of(task, table)))
        result.counts |= {task: len(labels), f"scored for {task}": int(scored.sum())}
        result.headlines |= dict.fromkeys(HEADLINES[task], f"scored for {task}")
        result.dropped |= labels.dropped
        if len(known := known_rows(task, table)):
            result.predictions.append(self._predictions(task, table.take(known), scores[known]))
        if unknown := given - int(scored.sum()):
            which = "categories too rare to learn" if task == CATEGORIES else "answerers outside the pool of experts"
            result.counts[f"left out for {task}"] = unknown
            result.notes.append(f"The questions left out for {task} have only {which}.")
        if not scored.any():
            result.notes.append(f"No question here has known {COLUMNS[task]}, so {task} cannot be scored.")
        elif task == CATEGORIES:
            result.categories = by_category(labels.names, self.scorer.assign(scores[scored]), truth[scored])

    def _predictions(self, task: str, table: Table, scores: np.ndarray) -> Predictions:
        """Also for the questions that have none of the kept labels, so that calibration counts that chance."""
        labels = self.scorer.tasks[task]
        names, scores = np.array(labels.names, object), labels.raise_parents(scores)
        best = best_first(scores)[:, :PLACES]
        return Predictions(
            task,
            keys=[{"question_id": name} for name in table.ids],
            labels=names[best],
            scores=self._unconditional(task, table, np.take_along_axis(scores, best, 1).astype(float)),
            predicted=[names[chosen].tolist() for chosen in self._chosen(task, scores, TOP)],
            truth=labels.truth(table),
        )

    def _chosen(self, task: str, scores: np.ndarray, top: int) -> list[np.ndarray]:
        """Each question's assigned categories or top experts, as label numbers, best first."""
        allowed = self.scorer.assign(scores) if task == CATEGORIES else scores != UNLISTED
        limit = top if task == EXPERTS else None
        return [order[mask[order]][:limit] for mask, order in zip(allowed, best_first(scores), strict=True)]

    def _rows(self, table: Table, found: dict[str, Scores], top: int, exclude: frozenset[str]) -> list[dict[str, Any]]:
        weights = next(iter(found.values())).picture_weight
        rows: list[dict[str, Any]] = [{"question_id": value} for value in table.ids]
        for task, scores_column in SCORE_COLUMNS.items():
            if task not in found:
                rows = [cells | {task: [], scores_column: []} for cells in rows]
                continue
            labels = self.scorer.tasks[task]
            scores = labels.raise_parents(found[task].labels)  # the paper's are flat
            # The excluded go after calibration, or whoever moves up to the first place would seem likelier.
            excluded = labels.among(exclude if task == EXPERTS else [])
            chosen = self._chosen(task, scores, top + excluded.sum())
            written = np.full((len(table), max(map(len, chosen))), UNLISTED)
            for row, numbers in enumerate(chosen):
                written[row, : len(numbers)] = scores[row, numbers]
            probabilities = self.calibration.probabilities(task, self._unconditional(task, table, written))
            for row, numbers in enumerate(chosen):
                places = np.flatnonzero(~excluded[numbers])[: top if task == EXPERTS else None]
                rows[row][task] = [labels.names[number] for number in numbers[places]]
                rows[row][scores_column] = probabilities[row, places].round(4).tolist()
        known = self.scorer.knows_askers(table)
        for row, cells in enumerate(rows):
            cells["picture_weight"] = None if weights is None else round(float(weights[row]), 4)
            cells["known_author"] = known[row]
        return rows

    def _examples(self, table: Table) -> list[Example]:
        found = self._score(table, explain=True)
        shown, texts = next(iter(found.values())), question_texts(table)[1]
        truths = {task: labels_of(task, table) for task in found}
        examples = []
        for number, row in enumerate(self._rows(table, found, EXAMPLE_EXPERTS, frozenset())):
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
