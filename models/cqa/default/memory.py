"""The labelled questions that a run keeps, so that new ones can join them without the training table.

M: questions remembered, L: a task's labels.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from models.cqa.activity import NOW, asked_at
from models.cqa.default.features import Features, number_of
from models.cqa.labels import EXPERTS, Labels, known_rows
from models.tensors import prefixed, under
from models.text.tfidf import sparse_from, sparse_state
from stores.tables import Table
from stores.tables.pictures import split

REMEMBERED = 50_000  # the latest questions of each task


@dataclass
class Age:
    """How far a run has moved on since its training, in questions."""

    trained: int
    all_remembered: bool  # false if the probes learned from more than the memory holds
    added: int = 0  # by updates
    unlearned: int = 0  # added or replaced since the probes were last fitted


@dataclass
class Memory:
    """One row for each question, in the order in which they were learned."""

    features: Features  # the dense ones in float16
    ids: np.ndarray  # `number_of` each question's id
    pictures: list[str | None]  # content hashes
    asked: np.ndarray  # times, also where `history` is off
    truth: dict[str, np.ndarray]  # by task: (M, L)
    known: dict[str, np.ndarray]  # by task: whether the question's labels were given, kept or not

    @classmethod
    def of(cls, table: Table, features: Features, tasks: dict[str, Labels]) -> "Memory":
        return cls(
            features.with_type(np.float16),
            np.array([number_of(name) for name in table.ids], dtype=np.int64),
            [value if used else None for value, used in zip(table.image_hashes, features.pictured, strict=True)],
            asked_at(table),
            {task: labels.matrix(table) for task, labels in tasks.items()},
            {task: np.isin(np.arange(len(table)), known_rows(task, table)) for task in tasks},
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def known_count(self) -> int:
        """The questions that some task can learn from."""
        return int(np.any([*self.known.values()], axis=0).sum())

    def take(self, rows: np.ndarray) -> "Memory":
        return Memory(
            self.features.take(rows),
            self.ids[rows],
            [self.pictures[row] for row in rows],
            self.asked[rows],
            {task: truth[rows] for task, truth in self.truth.items()},
            {task: known[rows] for task, known in self.known.items()},
        )

    def labelled(self, task: str) -> np.ndarray:
        """The rows that have one of the task's kept labels."""
        return np.flatnonzero(self.truth[task].any(1))

    def latest(self) -> "Memory":
        """Without the questions that no task can learn from, and those past the limit."""
        kept = np.zeros(len(self), bool)
        for known in self.known.values():
            rows = np.flatnonzero(known)
            kept[rows[np.argsort(self.features.time[rows], kind="stable")[-REMEMBERED:]]] = True
        return self.take(np.flatnonzero(kept))

    def joined(self, new: "Memory") -> "Memory":
        """These questions and then the new ones. A new one replaces its namesake, but for what it leaves out."""
        both = Memory(
            self.features.joined(new.features),
            np.concatenate([self.ids, new.ids]),
            self.pictures + new.pictures,
            np.concatenate([self.asked, new.asked]),
            {task: np.vstack([truth, new.truth[task]]) for task, truth in self.truth.items()},
            {task: np.concatenate([known, new.known[task]]) for task, known in self.known.items()},
        )
        _, older, newer = np.intersect1d(self.ids, new.ids, return_indices=True)
        both._inherit(older, newer + len(self))
        return both.take(np.setdiff1d(np.arange(len(both)), older))

    def date_as_latest(self, ids: np.ndarray) -> None:
        """Among dated questions, one without a time would be in nobody's past, and its answerers would seem idle."""
        for times in (self.asked, self.features.time):
            if (dated := times != NOW).any():
                times[~dated & np.isin(self.ids, ids)] = times[dated].max()

    def drop_pictures(self, removed: frozenset[str]) -> int:
        """Gives the number of questions that had one of these. They lose all their pictures, which are one mean."""
        rows = [row for row, value in enumerate(self.pictures) if not removed.isdisjoint(split(value))]
        self.features.picture[rows] = 0
        self.features.pictured[rows] = False
        for row in rows:
            self.pictures[row] = None
        return len(rows)

    def add_experts(self, users: list[str]) -> None:
        """Give these users a column each, with the questions that they answered before they were experts."""
        columns = {number_of(user): column for column, user in enumerate(users)}
        marks = np.zeros((len(self), len(users)), bool)
        for row, numbers in enumerate(self.features.answerers):
            marks[row, [columns[number] for number in numbers if number in columns]] = True
        self.truth[EXPERTS] = np.hstack([self.truth[EXPERTS], marks])

    def state(self) -> tuple[list[str | None], dict[str, np.ndarray]]:
        features = self.features
        arrays = {
            "ids": self.ids,
            "asked": self.asked,
            "meaning": features.meaning,
            "picture": features.picture[features.pictured],
            "asker": features.asker,
            "time": features.time,
            "answerers": np.fromiter(chain.from_iterable(features.answerers), np.int64),
            "answerer counts": np.fromiter(map(len, features.answerers), np.int64),
        }
        arrays |= prefixed("words", sparse_state(features.words))
        return self.pictures, arrays | prefixed("truth", self.truth) | prefixed("known", self.known)

    @classmethod
    def restore(cls, pictures: list[str | None], arrays: dict[str, Any]) -> "Memory":
        pictured = np.array([value is not None for value in pictures], bool)
        picture = np.zeros((len(pictures), arrays["picture"].shape[1]), np.float16)
        picture[pictured] = arrays["picture"]
        users, ends = arrays["answerers"].tolist(), arrays["answerer counts"].cumsum().tolist()
        answerers = np.fromiter((users[start:end] for start, end in zip([0, *ends], ends, strict=False)), object)
        words = sparse_from(under("words", arrays))
        features = Features(words, arrays["meaning"], picture, pictured, arrays["asker"], arrays["time"], answerers)
        return cls(features, arrays["ids"], pictures, arrays["asked"], under("truth", arrays), under("known", arrays))

    def _inherit(self, older: np.ndarray, newer: np.ndarray) -> None:
        """Give each newer row the time and the labels that only its older row has."""
        for times in (self.asked, self.features.time):
            times[newer] = np.where(times[newer] == NOW, times[older], times[newer])
        for task, known in self.known.items():
            source, target = older[~known[newer]], newer[~known[newer]]
            self.truth[task][target] = self.truth[task][source]
            known[target] = known[source]
            if task == EXPERTS:
                self.features.answerers[target] = self.features.answerers[source]
