"""CAMN as the shared loop sees it. The variant chooses the ranker; everything else is common."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import softmax
from torch import Tensor

from models.base import Model
from models.camn import config as settings
from models.camn.config import CamnConfig
from models.camn.default.relevance import RelevanceRanker
from models.camn.history import History, at, mentions_of
from models.camn.paper.bayes import BayesRanker
from models.camn.paper.ranker import PaperRanker
from models.camn.ranker import Queries, Ranker, State
from models.camn.scoring import TOP, best_first, hits, mention_ratios
from models.runs.predictions import PLACES, UNLISTED, Predictions
from models.runs.results import MODEL, Evaluation, Example
from models.tensors import prefixed, under
from models.text.words import words
from models.training.loader import in_order
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import Table
from stores.tables.mentions import handles

QUERIES_AT_ONCE = 20_000  # bounds the memory of a prediction
HISTORY_ARRAYS = ("fingerprints", "authors", "mention_posts", "mention_users", "ids", "times")
GROWTH_TO_RETRAIN = 1.5  # times the posts that the network learned from
TASK = "users"
HEADLINES = {"precision@1": "counted", "mrr": "counted", "precision@1 of all": "that mention someone"}


class Camn(Model[CamnConfig]):
    """Ranks the users that a post might mention."""

    kind = "posts"
    configure = staticmethod(settings.configure)
    history: History
    ranker: Ranker

    def fit(self, train: Table, validation: Table | None, trainer: Trainer) -> None:
        if train.times is not None:
            train = train.take(np.argsort(train.times, kind="stable"))
        self._adopt(History.of(train))
        self.trained_posts = len(train)
        if not len(self.history.queries):
            raise InputError(
                f"None of the {len(train):,} posts to train on mentions another user. Fill the mentions column, "
                "or leave it out to have the @handles read from the text."
            )
        labelled = None if validation is None else _labelled(validation)
        queries = Queries(labelled, self.history.everything, self.config) if labelled else None
        self.ranker.fit(train, queries if queries and queries.truth.any() else None, trainer)

    def feature_sets(self) -> list[str]:
        return self.ranker.feature_sets()

    @property
    def can_update(self) -> bool:
        return self.ranker.can_update and len(self.history.ids) > 0

    def update(self, table: Table) -> list[str]:
        change = self.history.changed(table, self.resources.store.removed())
        reasons = self.ranker.update(table, change)
        self.history = change.history
        if len(self.history) > GROWTH_TO_RETRAIN * self.trained_posts:
            reasons.append(
                f"The run holds {len(self.history):,} posts, and its network and calibration were learned from "
                f"{self.trained_posts:,}."
            )
        return reasons

    def predict(self, table: Table, top: int, exclude: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{"post_id": name} for name in table.ids]
        excluded = {self.history.users[user] for user in self.history.known(exclude)}
        for numbers, queries in self._queries(table):
            # Users are left out after calibration, as the others are no likelier for it.
            users, scores = self._ranked(queries, self.ranker.score(queries), top + len(excluded))
            scores = self.calibration.probabilities(TASK, scores, queries.cues)
            is_known = np.isin(queries.authors, self.history.authors)
            for query, number in enumerate(numbers):
                listed = np.flatnonzero(scores[query] != UNLISTED)
                places = [place for place in listed if users[query, place] not in excluded][:top]
                chosen = users[query, places].tolist()
                named = self.history.known([*table["mentions"][number], *handles(table["text"][number])])
                rows[number] |= {
                    "users": chosen,
                    "scores": scores[query, places].round(6).tolist(),
                    "already_mentioned": [user in named for user in self.history.numbers(chosen)],
                    "known_author": bool(is_known[query]),
                }
        return rows

    def evaluate(self, table: Table, examples: int = 0) -> Evaluation:
        labelled = _labelled(table)
        counts = {"posts": len(table), "that mention someone": len(labelled)}
        if not labelled:
            return Evaluation({}, counts=counts, notes=["No post mentions another user, so there is nothing to score."])
        outcomes: dict[str, list[tuple[np.ndarray, ...]]] = {}
        predictions = []
        shown: list[Example] = []
        for _, queries in self._queries(labelled):
            candidates, view, truth = queries.candidates, queries.view, queries.truth
            authors = queries.authors[candidates.queries]
            true = np.array([len(users) for users in mentions_of(queries.table)])
            counted = np.bincount(candidates.queries, truth & candidates.own, len(queries)) > 0
            rankings = {
                MODEL: self.ranker.score(queries),
                "most frequent": at(view.counts, authors, candidates.users),
                "most recent": at(view.latest, authors, candidates.users),
            }
            for name, scores in rankings.items():
                outcomes.setdefault(name, []).append((*hits(candidates, truth, scores), true, counted))
            predictions.append(self._predictions(queries, rankings[MODEL]))
            if examples and not shown:
                shown = self._examples(queries, rankings[MODEL], counted, examples)
        joined = {name: map(np.concatenate, zip(*parts, strict=True)) for name, parts in outcomes.items()}
        result = Evaluation.of({name: mention_ratios(*arrays) for name, arrays in joined.items()})
        result.counts = counts | {"counted": sum(int(part[-1].sum()) for part in outcomes[MODEL])}
        result.headlines = dict(HEADLINES)
        result.predictions = predictions
        result.examples = shown
        result.notes.append(
            "A post is counted if it mentions someone whom its author had mentioned before; coverage is their share."
        )
        result.notes += self._names_in_text(labelled) + self.ranker.notes()
        return result

    def state(self) -> State:
        vocabulary, tensors = self.ranker.state()
        history = {name: getattr(self.history, name) for name in HISTORY_ARRAYS}
        vocabulary |= {"pictures": self.history.pictures, "trained_posts": self.trained_posts}
        return {"users": self.history.users, **vocabulary}, tensors | prefixed("history", history)

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        arrays = {name: values.numpy() for name, values in under("history", tensors).items()}
        self._adopt(History(vocabulary["users"], **arrays, pictures=vocabulary.get("pictures", [])))
        self.trained_posts = vocabulary.get("trained_posts", len(self.history))
        self.ranker.restore(vocabulary, tensors)

    def _adopt(self, history: History) -> None:
        kind: type[Ranker] = PaperRanker
        if self.config.variant in ("relevance", *settings.LINEAR_VARIANTS):
            kind = RelevanceRanker
        elif self.config.variant == "nb":
            kind = BayesRanker
        self.history = history
        self.ranker = kind(self.config, self.resources, history)

    def _queries(self, table: Table) -> Iterator[tuple[np.ndarray, Queries]]:
        """Row numbers with their queries. An author's posts stay together, to share the work on their candidates."""
        authors = self.history.numbers(table["author"])
        for rows, view in self.history.views_for(table):
            rows = rows[np.argsort(authors[rows], kind="stable")]
            for part in in_order(len(rows), QUERIES_AT_ONCE):
                yield rows[part], Queries(table.take(rows[part]), view, self.config)

    def _ranked(self, queries: Queries, logits: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
        """(queries, places): the best users' names, and their scores before calibration."""
        candidates = queries.candidates
        order = best_first(candidates, logits)
        shape = len(queries), min(top, np.diff(candidates.starts).max())
        users, scores = np.full(shape, "", object), np.full(shape, UNLISTED)
        # Shares of the post: a network's overall level differs after the refit, and the calibration would not follow.
        to_scores = self.ranker.probabilities if self.is_format_1 else softmax
        for query in np.unique(candidates.queries):
            pairs = order[candidates.pairs(query)]
            best = candidates.users[pairs[:top]]
            users[query, : len(best)] = [self.history.users[user] for user in best]
            scores[query, : len(best)] = to_scores(logits[pairs].astype(float))[:top]
        return users, scores

    def _predictions(self, queries: Queries, logits: np.ndarray) -> Predictions:
        """Also for the posts whose user is no candidate, so that calibration counts that chance."""
        users, scores = self._ranked(queries, logits, PLACES)
        keys = [{"post_id": name} for name in queries.table.ids]
        predicted = [[user for user in row if user] for row in users[:, :TOP].tolist()]
        return Predictions(TASK, keys, users, scores, predicted, mentions_of(queries.table), cues=queries.cues)

    def _names_in_text(self, labelled: Table) -> list[str]:
        sample = labelled.take(np.arange(0, len(labelled), 1 + len(labelled) // 1000))
        named = [
            any(f" {' '.join(words(user.partition('@')[0]))} " in f" {' '.join(post)} " for user in users)
            for post, users in zip(self.history.words(sample), mentions_of(sample), strict=True)
        ]
        if np.mean(named) <= 0.5:
            return []
        return [
            f"{np.mean(named):.0%} of the posts name the mentioned user in plain words, so the model can read the "
            "answer. If drafts will not have the name, remove it from the text or write it with an @."
        ]

    def _examples(self, queries: Queries, scores: np.ndarray, counted: np.ndarray, count: int) -> list[Example]:
        """Counted posts drawn at random, those with a picture first."""
        pool = np.random.default_rng(0).permutation(np.flatnonzero(counted))
        chosen = sorted(pool.tolist(), key=lambda query: not queries.table.image_hashes[query])[:count]
        if not chosen:
            return []
        order = best_first(queries.candidates, scores)
        ranked = [queries.candidates.users[order[queries.candidates.pairs(query)][:TOP]] for query in chosen]
        table = queries.table.take(chosen)
        attention = self.ranker.attention(Queries(table, queries.view, self.config), np.array([r[0] for r in ranked]))
        return [
            Example(
                id=table.ids[i],
                predicted=[self.history.users[user] for user in ranked[i]],
                truth=truth,
                image_hash=table.image_hashes[i],
                caption=f"by {table['author'][i]}",
                text=table["text"][i],
                **attention[i]._asdict(),
            )
            for i, truth in enumerate(mentions_of(table))
        ]


def _labelled(table: Table) -> Table:
    return table.take([row for row, users in enumerate(mentions_of(table)) if users])
