"""CAMN as the shared training code sees it. The variant chooses the scorer, and all the rest is common."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import softmax
from torch import Tensor

from models.base import Model
from models.camn.config import LINEAR_VARIANTS, CamnConfig, configure
from models.camn.default.scorer import DefaultScorer
from models.camn.evaluation import TASK, evaluate, notes_on_plain_names
from models.camn.history import History, mentions_of
from models.camn.merge import merge_posts
from models.camn.paper.bayes import BayesScorer
from models.camn.paper.scorer import PaperScorer
from models.camn.queries import Queries
from models.camn.ranking import Ranking
from models.camn.scorer import Scorer, State
from models.runs.predictions import UNLISTED
from models.runs.results import Evaluation
from models.tensors import prefixed, under
from models.training.loader import in_order
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import Table
from stores.tables.mentions import handles

QUERIES_AT_ONCE = 20_000  # bounds the memory of a prediction
HISTORY_ARRAYS = ("fingerprints", "authors", "mention_posts", "mention_users", "ids", "times")
GROWTH_TO_RETRAIN = 1.5  # times the posts that the network learned from


class Camn(Model[CamnConfig]):
    """Ranks the users that a post might mention."""

    kind = "posts"
    configure = staticmethod(configure)
    scorer: Scorer

    @property
    def history(self) -> History:
        return self.scorer.history

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        if train.times is not None:
            train = train.take(np.argsort(train.times, kind="stable"))
        self.scorer = self._new_scorer(History.of(train))
        self.trained_posts = len(train)
        if not len(self.history.labelled_posts):
            raise InputError(
                f"None of the {len(train):,} posts to train on mentions another user. Fill the mentions column, "
                "or leave it out to have the @handles read from the text."
            )
        self.scorer.fit(train, self._validation_queries(validation), trainer)

    def feature_sets(self) -> list[str]:
        return self.scorer.feature_sets()

    @property
    def can_update(self) -> bool:
        return self.scorer.can_update and len(self.history.ids) > 0

    def update(self, table: Table) -> list[str]:
        merge = merge_posts(self.history, table, self.resources.store.removed())
        reasons = self.scorer.update(table, merge)
        if len(self.history) > GROWTH_TO_RETRAIN * self.trained_posts:
            reasons.append(
                f"The run holds {len(self.history):,} posts, and its network and calibration were learned from "
                f"{self.trained_posts:,}."
            )
        return reasons

    def predict(self, table: Table, top: int, exclude: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        excluded = {self.history.users[user] for user in self.history.known_numbers(exclude)}
        answers: dict[int, dict[str, Any]] = {}
        for rows, queries in self._queries(table):
            answers.update(zip(rows.tolist(), self._answers(queries, top, excluded), strict=True))
        return [answers[row] for row in range(len(table))]

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        labelled = _labelled(table)
        counts = {"posts": len(table), "that mention someone": len(labelled)}
        if not labelled:
            return Evaluation({}, counts=counts, notes=["No post mentions another user, so there is nothing to score."])
        parts = (queries for _, queries in self._queries(labelled))
        result = evaluate(self.scorer, parts, self._to_scores, examples)
        result.counts = counts | result.counts
        result.notes += notes_on_plain_names(self.history, labelled) + self.scorer.notes()
        return result

    def state(self) -> State:
        history = self.history
        vocabulary, tensors = self.scorer.state()
        vocabulary |= {"pictures": history.pictures, "trained_posts": self.trained_posts}
        arrays = {name: getattr(history, name) for name in HISTORY_ARRAYS}
        return {"users": history.users, **vocabulary}, tensors | prefixed("history", arrays)

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        arrays = {name: values.numpy() for name, values in under("history", tensors).items()}
        history = History(vocabulary["users"], **arrays, pictures=vocabulary.get("pictures", []))
        self.trained_posts = vocabulary.get("trained_posts", len(history))
        self.scorer = self._new_scorer(history)
        self.scorer.restore(vocabulary, tensors)

    def _new_scorer(self, history: History) -> Scorer:
        if self.config.variant in ("relevance", *LINEAR_VARIANTS):
            return DefaultScorer(self.config, self.resources, history)
        if self.config.variant == "nb":
            return BayesScorer(self.config, self.resources, history)
        return PaperScorer(self.config, self.resources, history)

    def _validation_queries(self, validation: Table | None) -> Queries | None:
        """None if no validation post mentions one of its candidates."""
        if validation is None:
            return None
        queries = Queries(_labelled(validation), self.history.full_view, self.config)
        return queries if len(queries) and queries.truth.any() else None

    def _queries(self, table: Table) -> Iterator[tuple[np.ndarray, Queries]]:
        """Row numbers with their queries. An author's posts stay together, to share the work on their candidates."""
        authors = self.history.numbers(table["author"])
        for rows, view in self.history.views_for(table):
            by_author = rows[np.argsort(authors[rows], kind="stable")]
            for part in in_order(len(rows), QUERIES_AT_ONCE):
                yield by_author[part], Queries(table.take(by_author[part]), view, self.config)

    def _to_scores(self, logits: np.ndarray) -> np.ndarray:
        """The scores of one query's candidates, before calibration."""
        if self.is_format_1:
            return self.scorer.format_1_scores(logits)
        # A softmax for every variant: the refit shifts all of a network's logits, and the calibration would not follow.
        return softmax(logits)

    def _answers(self, queries: Queries, top: int, excluded: set[str]) -> Iterator[dict[str, Any]]:
        """The row that `predict` gives for each query."""
        table = queries.table
        # Excluded users are dropped after calibration, as excluding one makes the others no likelier.
        ranking = Ranking.of(queries, self.scorer.score(queries), top + len(excluded), self._to_scores)
        scores = self.calibration.probabilities(TASK, ranking.scores, queries.cues)
        is_known_author = np.isin(queries.authors, self.history.authors)
        for query, post_id in enumerate(table.ids):
            listed = np.flatnonzero(scores[query] != UNLISTED)
            places = [place for place in listed if ranking.users[query, place] not in excluded][:top]
            users = ranking.users[query, places].tolist()
            mentioned = self.history.known_numbers([*table["mentions"][query], *handles(table["text"][query])])
            yield {
                "post_id": post_id,
                "users": users,
                "scores": scores[query, places].round(6).tolist(),
                "already_mentioned": [user in mentioned for user in self.history.numbers(users)],
                "known_author": bool(is_known_author[query]),
            }


def _labelled(table: Table) -> Table:
    """The posts that mention someone."""
    return table.take([row for row, users in enumerate(mentions_of(table)) if users])
