"""The default's evidence for each pair of a question and a label, drawn from earlier questions.

Q: questions asked about, M: questions remembered, L: labels.
"""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from models.cqa.default.constants import Constants
from models.cqa.default.features import NOBODY, FeatureReader, Features
from models.cqa.default.memory import Memory
from models.cqa.default.names import Names
from models.cqa.default.neighbours import Nearest, Search
from models.cqa.default.ridge import predict, ridge

Probes = dict[str, np.ndarray]  # by their field of Evidence

# Users in order; then for each, and last for a stranger, their questions' labels and number.
Tally = tuple[np.ndarray, sparse.csr_matrix, np.ndarray]


def fit_probes(memory: Memory, task: str, constants: Constants, first_label: int = 0) -> Probes:
    rows = memory.labelled(task)
    features, truth = memory.features.take(rows).with_type(np.float32), memory.truth[task][rows, first_label:]
    pictured = features.pictured
    return {
        "word_probes": ridge(features.words, truth, constants.penalties),
        "meaning_probes": ridge(features.meaning, truth, constants.penalties),
        "picture_probes": ridge(features.picture[pictured], truth[pictured], constants.penalties),
    }


@dataclass
class Evidence:
    """What some labelled questions teach. Runs of format 1 saved these arrays as they are, and have no search."""

    word_probes: np.ndarray  # (penalties, features + 1, L)
    meaning_probes: np.ndarray
    picture_probes: np.ndarray
    truth: np.ndarray  # (M, L), oldest first
    meaning: np.ndarray  # (M, features)
    time: np.ndarray  # (M,)
    asker: np.ndarray  # (M,)
    answers: np.ndarray  # (answers, 2): a remembered question's row and a user
    search: Search | None

    @classmethod
    def of(cls, probes: Probes, memory: Memory, task: str, reader: FeatureReader) -> "Evidence":
        rows = memory.labelled(task)
        rows = rows[np.argsort(memory.features.time[rows], kind="stable")]
        features, truth = memory.features.take(rows), memory.truth[task][rows]
        answers = [(row, user) for row, users in enumerate(features.answerers) for user in users]
        return cls(
            **probes,
            truth=truth,
            meaning=features.meaning,
            time=features.time,
            asker=features.asker,
            answers=np.array(answers, dtype=np.int64).reshape(-1, 2),
            search=Search(features, truth, next(iter(reader.picture_sets.values()), 0), reader.constants),
        )

    @property
    def probes(self) -> Probes:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name.endswith("_probes")}

    def knows(self, users: np.ndarray) -> np.ndarray:
        """Whether each user asked or answered one of these questions."""
        return np.isin(users, self._tallies[-1][0])

    def about(self, questions: Features, names: Names, constants: Constants) -> np.ndarray:
        """(Q, L, text_kinds + picture_kinds)."""
        by_meaning = Nearest(torch.from_numpy(questions.meaning) @ self._meaning.T, self._truth, constants.neighbours)
        has_meaning = questions.meaning.shape[1] > 0
        text = [
            *(predict(questions.words, probe) for probe in self.word_probes),
            *(predict(questions.meaning, probe) for probe in self.meaning_probes),
            has_meaning * by_meaning.votes(constants.temperature),
            *(self._threads(questions.asker, *tally) for tally in self._tallies),
            *(self._recent(questions.time, count) for count in constants.recent),
            *names.matches(questions),
        ]
        picture = [predict(questions.picture, probe) for probe in self.picture_probes]
        if self.search:
            for_words, for_meaning, for_picture = constants.closeness
            text += [self.search.by_words(questions.words, for_words), by_meaning.closeness(for_meaning)]
            picture.append(self.search.by_picture(questions.picture, for_picture))
            picture += names.picture_matches(questions.picture - self.search.mean_picture)
        if constants.fading:
            text += self._absence(questions.time, constants.fading)  # last, where the ranker looks for it
        return np.stack(text + picture, axis=2, dtype=np.float16)

    @cached_property
    def _truth(self) -> sparse.csr_matrix:
        return sparse.csr_matrix(self.truth, dtype=np.float32)

    @cached_property
    def _hits(self) -> np.ndarray:
        """The places of the true cells when the labels' columns are laid end to end, after one that is before all."""
        labels, rows = np.nonzero(self.truth.T)
        last_at_that_time = np.searchsorted(self.time, self.time, side="right") - 1  # their own order means nothing
        return np.append(-1, labels * len(self.truth) + last_at_that_time[rows])

    @cached_property
    def _average(self) -> np.ndarray:
        return self.truth.mean(0)

    @cached_property
    def _meaning(self) -> torch.Tensor:
        return torch.from_numpy(self.meaning).float()

    @cached_property
    def _tallies(self) -> list[Tally]:
        """Of the questions that each user asked, then of those that they asked or answered."""
        asked = np.column_stack([np.arange(len(self.asker)), self.asker])[self.asker != NOBODY]
        tallies = []
        for rows, visitors in (asked.T, np.vstack([asked, self.answers]).T):
            users, numbers = np.unique(visitors, return_inverse=True)
            took_part = sparse.csr_matrix(
                (np.ones(len(rows)), (numbers, rows)), shape=(len(users) + 1, len(self.truth))
            )
            tallies.append((users, took_part @ self._truth, np.asarray(took_part.sum(1))))
        return tallies

    def _threads(
        self, askers: np.ndarray, users: np.ndarray, hits: sparse.csr_matrix, counts: np.ndarray
    ) -> np.ndarray:
        """The labels of the questions that the asker took part in."""
        places = np.searchsorted(users, askers)
        places[np.searchsorted(users, askers, side="right") == places] = len(users)
        return self._rate(hits[places].toarray(), counts[places])

    def _recent(self, times: np.ndarray, count: int) -> np.ndarray:
        """The labels of the last questions asked strictly before each time: who is active, and what is current."""
        rows = np.searchsorted(self.time, times)[:, None] - np.arange(1, count + 1)
        cells = np.ones((rows >= 0).sum()), (np.nonzero(rows >= 0)[0], rows[rows >= 0])
        window = sparse.csr_matrix(cells, shape=(len(times), len(self.truth)))
        return self._rate((window @ self._truth).toarray(), np.asarray(window.sum(1)))

    def _absence(self, times: np.ndarray, fading: float) -> list[np.ndarray]:
        """How many questions have gone by since each label was last seen, and minus the log chance that it is current.

        Questions are counted and not days, so a run that is merely old does not take everyone for gone.
        """
        earlier = np.searchsorted(self.time, times)[:, None]
        ends = np.arange(self.truth.shape[1]) * len(self.truth) + earlier
        last = self._hits[np.searchsorted(self._hits, ends) - 1]
        gone_by = np.minimum(ends - last - 1, earlier)  # a hit further back is another label's
        return [np.log1p(gone_by), np.log1p(np.square(gone_by * self._average / fading))]

    def _rate(self, hits: np.ndarray, questions: np.ndarray) -> np.ndarray:
        """A share, smoothed by one average question."""
        return (hits + self._average) / (questions + 1)
