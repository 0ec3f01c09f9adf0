"""Questions with their features and labels. A run saves them, so that `update` needs no training table.

Shapes: N questions, L labels of a task.
"""

from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from models.cqa.answer_rate import NOW, asked_at
from models.cqa.default.features import Features, id_number
from models.cqa.labels import EXPERTS, Labels, known_rows
from models.tensors import prefixed, under
from models.text.tfidf import sparse_from, sparse_state
from stores.tables import Table, pictures

MAX_SAVED = 50_000  # a run saves this many of each task's latest questions


@dataclass
class LabelledQuestions:
    """The features and labels of some questions, one row each, in the order in which they were added."""

    features: Features  # with the embeddings in float16
    ids: np.ndarray  # `id_number` of each question's id
    image_hashes: list[str | None]
    created_at: np.ndarray  # unlike `features.time`, it is filled even when `history` is off
    truth: dict[str, np.ndarray]  # by task: (N, L)
    is_known: dict[str, np.ndarray]  # by task: whether the table gave the question's labels, even if all are rare

    @classmethod
    def of(cls, table: Table, features: Features, tasks: dict[str, Labels]) -> "LabelledQuestions":
        hashes = zip(table.image_hashes, features.has_picture, strict=True)
        return cls(
            features=features.astype(np.float16),
            ids=np.array([id_number(name) for name in table.ids], dtype=np.int64),
            image_hashes=[value if is_used else None for value, is_used in hashes],
            created_at=asked_at(table),
            truth={task: labels.matrix(table) for task, labels in tasks.items()},
            is_known={task: np.isin(np.arange(len(table)), known_rows(task, table)) for task in tasks},
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def known_count(self) -> int:
        """How many of the questions some task can learn from."""
        return int(np.any(list(self.is_known.values()), axis=0).sum())

    def take(self, rows: np.ndarray) -> "LabelledQuestions":
        return LabelledQuestions(
            features=self.features.take(rows),
            ids=self.ids[rows],
            image_hashes=[self.image_hashes[row] for row in rows],
            created_at=self.created_at[rows],
            truth={task: truth[rows] for task, truth in self.truth.items()},
            is_known={task: is_known[rows] for task, is_known in self.is_known.items()},
        )

    def labelled_rows(self, task: str) -> np.ndarray:
        """The rows that have at least one of the task's kept labels."""
        return np.flatnonzero(self.truth[task].any(1))

    def oldest_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(self.features.time[rows], kind="stable")]

    def latest(self) -> "LabelledQuestions":
        """The questions that a run saves: for each task, the latest MAX_SAVED whose labels are known."""
        is_kept = np.zeros(len(self), bool)
        for is_known in self.is_known.values():
            rows = self.oldest_first(np.flatnonzero(is_known))
            is_kept[rows[-MAX_SAVED:]] = True
        return self.take(np.flatnonzero(is_kept))

    def merged_with(self, new: "LabelledQuestions") -> "LabelledQuestions":
        """These questions and then the new ones.

        A new question replaces the old one with the same id, and keeps its time and labels where it has none itself.
        """
        both = LabelledQuestions(
            features=self.features.followed_by(new.features),
            ids=np.concatenate([self.ids, new.ids]),
            image_hashes=self.image_hashes + new.image_hashes,
            created_at=np.concatenate([self.created_at, new.created_at]),
            truth={task: np.vstack([self.truth[task], new.truth[task]]) for task in self.truth},
            is_known={task: np.concatenate([self.is_known[task], new.is_known[task]]) for task in self.is_known},
        )
        _, replaced, replacements = np.intersect1d(self.ids, new.ids, return_indices=True)
        both._fill_gaps(replacements + len(self), replaced)
        return both.take(np.setdiff1d(np.arange(len(both)), replaced))

    def date_as_latest(self, ids: np.ndarray) -> None:
        """Give the latest known time to those of these questions that have none.

        Among dated questions, an undated one would come before no other, and its answerers would seem idle.
        """
        is_chosen = np.isin(self.ids, ids)
        for times in (self.created_at, self.features.time):
            is_dated = times != NOW
            if is_dated.any():
                times[is_chosen & ~is_dated] = times[is_dated].max()

    def drop_pictures(self, removed: frozenset[str]) -> None:
        """Erase the picture features of the questions that show a removed picture.

        A question with several pictures loses them all, because only their mean is saved.
        """
        rows = [row for row, value in enumerate(self.image_hashes) if not removed.isdisjoint(pictures.split(value))]
        self.features.picture_embedding[rows] = 0
        self.features.has_picture[rows] = False
        for row in rows:
            self.image_hashes[row] = None

    def add_experts(self, users: list[str]) -> None:
        """Add a column of truth for each user, which marks the questions that they have already answered."""
        columns = {id_number(user): column for column, user in enumerate(users)}
        answered = np.zeros((len(self), len(users)), bool)
        for row, answerers in enumerate(self.features.answerers):
            for user in columns.keys() & answerers:
                answered[row, columns[user]] = True
        self.truth[EXPERTS] = np.hstack([self.truth[EXPERTS], answered])

    def arrays(self) -> dict[str, np.ndarray]:
        """Everything but `image_hashes`, under the names that a run's weights file has."""
        features = self.features
        return {
            "ids": self.ids,
            "asked": self.created_at,
            "meaning": features.text_embedding,
            "picture": features.picture_embedding[features.has_picture],
            "asker": features.asker,
            "time": features.time,
            "answerers": np.fromiter(chain.from_iterable(features.answerers), np.int64),
            "answerer counts": np.fromiter(map(len, features.answerers), np.int64),
            **prefixed("words", sparse_state(features.tfidf)),
            **prefixed("truth", self.truth),
            **prefixed("known", self.is_known),
        }

    @classmethod
    def restore(cls, image_hashes: list[str | None], arrays: dict[str, Any]) -> "LabelledQuestions":
        has_picture = np.array([value is not None for value in image_hashes], bool)
        picture_embedding = np.zeros((len(image_hashes), arrays["picture"].shape[1]), np.float16)
        picture_embedding[has_picture] = arrays["picture"]

        all_answerers = arrays["answerers"].tolist()
        bounds = [0, *arrays["answerer counts"].cumsum().tolist()]
        answerers = (all_answerers[start:end] for start, end in pairwise(bounds))

        features = Features(
            tfidf=sparse_from(under("words", arrays)),
            text_embedding=arrays["meaning"],
            picture_embedding=picture_embedding,
            has_picture=has_picture,
            asker=arrays["asker"],
            time=arrays["time"],
            answerers=np.fromiter(answerers, object),
        )
        return cls(
            features=features,
            ids=arrays["ids"],
            image_hashes=image_hashes,
            created_at=arrays["asked"],
            truth=under("truth", arrays),
            is_known=under("known", arrays),
        )

    def _fill_gaps(self, rows: np.ndarray, sources: np.ndarray) -> None:
        """Where one of `rows` has no time, or no labels for a task, copy them from its row in `sources`."""
        for times in (self.created_at, self.features.time):
            times[rows] = np.where(times[rows] == NOW, times[sources], times[rows])
        for task, is_known in self.is_known.items():
            has_gap = ~is_known[rows]
            target = rows[has_gap]
            source = sources[has_gap]
            self.truth[task][target] = self.truth[task][source]
            is_known[target] = is_known[source]
            if task == EXPERTS:
                self.features.answerers[target] = self.features.answerers[source]
