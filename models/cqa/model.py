"""CQA as the shared commands see it. It chooses the labels, trains a scorer, and turns its scores into predictions."""

from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from models.base import Model
from models.cqa.answer_rate import AnswerRate
from models.cqa.config import CHANCE, CqaConfig, configure
from models.cqa.default.scorer import DefaultScorer
from models.cqa.default.update import update
from models.cqa.evaluation import make_examples, measure
from models.cqa.labels import CATEGORIES, COLUMNS, EXPERTS, Labels, choose_tasks, known_rows
from models.cqa.metrics import best_first, pooled_by_category
from models.cqa.paper.scorer import PaperScorer
from models.cqa.scorer import ChanceScorer, Scorer, Scores
from models.runs.calibration import require_numbers
from models.runs.predictions import PLACES, UNLISTED, Predictions
from models.runs.results import Evaluation, Example
from models.tensors import prefixed, under
from models.training.loader import in_order
from models.training.loop import Trainer
from stores.tables import Table

ROWS_AT_ONCE = 8192
SCORE_COLUMNS = {CATEGORIES: "category_scores", EXPERTS: "expert_scores"}
EVALUATED_EXPERTS = 5  # that count as predicted in an evaluation, as `predict` lists by default
EXAMPLE_EXPERTS = 3
DECIMALS = 4  # of the scores that `predict` writes


class Cqa(Model[CqaConfig]):
    """Assigns a question's categories, and ranks the users likely to answer it."""

    kind = "questions"
    configure = staticmethod(configure)

    scorer: Scorer
    answer_rate: AnswerRate | None = None  # only in a run that ranks experts, and not in format 1

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        self.scorer = self._new_scorer(choose_tasks(train, self.config))
        self.scorer.fit(train, validation, trainer)
        self.answer_rate = None
        if EXPERTS in self.scorer.tasks:
            tables = [train] if validation is None else [train, validation]
            self.answer_rate = AnswerRate.of(tables, self.scorer.tasks[EXPERTS])

    def feature_sets(self) -> list[str]:
        return self.scorer.feature_sets()

    def learned_rows(self, train: Table) -> np.ndarray:
        return train.row_hashes()[self._has_label(train)]

    @staticmethod
    def combine(folds: list[Evaluation]) -> Evaluation:
        combined = Model.combine(folds)
        for task in COLUMNS:
            if task in combined.counts:  # the number of its labels, which does not add up over folds
                combined.counts[task] = max(fold.counts.get(task, 0) for fold in folds)
        combined.categories = pooled_by_category([fold.categories for fold in folds])
        combined.dropped = {name: count for fold in folds for name, count in fold.dropped.items()}
        return combined

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        parts = [self._score(table.take(rows)) for rows in in_order(len(table), ROWS_AT_ONCE)]
        scores = {task: np.concatenate([part[task].labels for part in parts]) for task in self.scorer.tasks}
        result = measure(self.scorer, table, scores)
        for task in scores:
            # This includes questions with none of the kept labels, so that calibration counts that chance.
            rows = known_rows(task, table)
            if len(rows):
                result.predictions.append(self._uncalibrated_predictions(task, table.take(rows), scores[task][rows]))
        if examples:
            result.examples = self._examples(table, examples)
        return result

    def predict(self, table: Table, top: int, exclude: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        predictions = []
        for rows in in_order(len(table), ROWS_AT_ONCE):
            part = table.take(rows)
            predictions += self._output_rows(part, self._score(part), top, exclude)
        return predictions

    @property
    def can_update(self) -> bool:
        """The paper's networks hold all that they know in their weights, and runs of format 1 saved too little."""
        return isinstance(self.scorer, DefaultScorer) and self.scorer.questions is not None

    def update(self, table: Table) -> list[str]:
        assert isinstance(self.scorer, DefaultScorer)
        reasons_to_train = update(self.scorer, table)
        questions = self.scorer.questions
        if questions is not None and EXPERTS in self.scorer.tasks:
            is_known = questions.is_known[EXPERTS]
            answered = questions.truth[EXPERTS][is_known].any(1)
            self.answer_rate = AnswerRate.from_answers(questions.created_at[is_known], answered)
        return reasons_to_train

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state, tensors = self.scorer.state()
        if self.answer_rate:
            tensors |= prefixed("activity", asdict(self.answer_rate))
        return {"labels": [asdict(labels) for labels in self.scorer.tasks.values()], **state}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.scorer = self._new_scorer({labels["task"]: Labels(**labels) for labels in vocabulary["labels"]})
        self.scorer.restore(vocabulary, tensors)
        if saved := under("activity", tensors):
            self.answer_rate = AnswerRate(**{name: tensor.numpy() for name, tensor in saved.items()})

    def _new_scorer(self, tasks: dict[str, Labels]) -> Scorer:
        if not self.config.variant:
            return DefaultScorer(self.config, self.resources, tasks)
        if self.config.variant in CHANCE:
            return ChanceScorer(self.config, self.resources, tasks)
        return PaperScorer(self.config, self.resources, tasks)

    def _has_label(self, table: Table) -> np.ndarray:
        return np.any([labels.matrix(table).any(1) for labels in self.scorer.tasks.values()], axis=0)

    def _score(self, table: Table, explain: bool = False) -> dict[str, Scores]:
        """The scorer's scores, in which the asker is UNLISTED."""
        scores = self.scorer.score(table, explain)
        for task, labels in self.scorer.tasks.items():
            require_numbers(scores[task].labels)  # or NaN would merely assign nothing
            scores[task].labels[labels.is_asker(table)] = UNLISTED
        return scores

    def _times_answer_rate(self, task: str, table: Table, scores: np.ndarray) -> np.ndarray:
        """A network scores an expert given that some expert answers. This counts the chance that none does."""
        if task != EXPERTS or not self.answer_rate:
            return scores
        return scores * self.answer_rate.chances(table)[:, None]

    def _chosen_labels(self, task: str, scores: np.ndarray, top: int) -> list[np.ndarray]:
        """Each question's assigned categories or its `top` experts, as label numbers, best first."""
        is_allowed = self.scorer.assign(scores) if task == CATEGORIES else scores != UNLISTED
        rankings = [order[allowed[order]] for allowed, order in zip(is_allowed, best_first(scores), strict=True)]
        return rankings if task == CATEGORIES else [ranking[:top] for ranking in rankings]

    def _uncalibrated_predictions(self, task: str, table: Table, scores: np.ndarray) -> Predictions:
        labels = self.scorer.tasks[task]
        names = np.array(labels.names, object)
        scores = labels.raise_parents(scores)
        best = best_first(scores)[:, :PLACES]
        best_scores = np.take_along_axis(scores, best, 1).astype(float)
        return Predictions(
            task,
            keys=[{"question_id": question_id} for question_id in table.ids],
            labels=names[best],
            scores=self._times_answer_rate(task, table, best_scores),
            predicted=[names[chosen].tolist() for chosen in self._chosen_labels(task, scores, EVALUATED_EXPERTS)],
            truth=labels.true_names(table),
        )

    def _output_rows(
        self, table: Table, scores: dict[str, Scores], top: int, exclude: frozenset[str]
    ) -> list[dict[str, Any]]:
        """The rows that `predict` writes."""
        rows: list[dict[str, Any]] = [{"question_id": question_id} for question_id in table.ids]
        for task, score_column in SCORE_COLUMNS.items():
            if task in scores:
                listings = self._listings(task, table, scores[task].labels, top, exclude)
            else:
                listings = [([], []) for _ in rows]
            for row, (names, probabilities) in zip(rows, listings, strict=True):
                row[task] = names
                row[score_column] = probabilities

        picture_weights = next(iter(scores.values())).picture_weight
        knows_asker = self.scorer.knows_askers(table)
        for number, row in enumerate(rows):
            row["picture_weight"] = None if picture_weights is None else round(float(picture_weights[number]), DECIMALS)
            row["known_author"] = knows_asker[number]
        return rows

    def _listings(
        self, task: str, table: Table, scores: np.ndarray, top: int, exclude: frozenset[str]
    ) -> list[tuple[list[str], list[float]]]:
        """For each question, the names of its predicted labels and their calibrated probabilities."""
        labels = self.scorer.tasks[task]
        scores = labels.raise_parents(scores)  # the paper's networks score flat labels
        is_excluded = labels.mask(exclude if task == EXPERTS else [])
        # Excluded users are dropped only after calibration, or whoever moved up to the first place would seem likelier.
        rankings = self._chosen_labels(task, scores, top + is_excluded.sum())
        ranked_scores = np.full((len(table), max(map(len, rankings))), UNLISTED)
        for row, ranking in enumerate(rankings):
            ranked_scores[row, : len(ranking)] = scores[row, ranking]
        probabilities = self.calibration.probabilities(task, self._times_answer_rate(task, table, ranked_scores))

        listings = []
        for row, ranking in enumerate(rankings):
            places = np.flatnonzero(~is_excluded[ranking])
            if task == EXPERTS:
                places = places[:top]
            names = [labels.names[label] for label in ranking[places]]
            listings.append((names, probabilities[row, places].round(DECIMALS).tolist()))
        return listings

    def _examples(self, table: Table, count: int) -> list[Example]:
        # Questions with labels come first, and among them those with a picture: they have the most to show.
        lacks_picture = np.array([value is None for value in table.image_hashes])
        order = np.lexsort((lacks_picture, ~self._has_label(table)))
        shown = table.take(order[:count])
        scores = self._score(shown, explain=True)
        predictions = self._output_rows(shown, scores, EXAMPLE_EXPERTS, exclude=frozenset())
        return make_examples(shown, scores, predictions, max_words=self.config.length)
