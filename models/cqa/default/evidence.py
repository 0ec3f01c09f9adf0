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
from models.cqa.default.ridge import predict, ridge
from models.cqa.labels import CATEGORIES, SEPARATOR, Labels
from models.cqa.text import clean, split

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
    """What some labelled questions teach. Runs of format 1 saved these fields as they are."""

    word_probes: np.ndarray  # (penalties, features + 1, L)
    meaning_probes: np.ndarray
    picture_probes: np.ndarray
    truth: np.ndarray  # (M, L), oldest first
    meaning: np.ndarray  # (M, features)
    time: np.ndarray  # (M,)
    asker: np.ndarray  # (M,)
    answers: np.ndarray  # (answers, 2): a remembered question's row and a user

    @classmethod
    def of(cls, probes: Probes, memory: Memory, task: str) -> "Evidence":
        features, rows = memory.features, memory.labelled(task)
        rows = rows[np.argsort(features.time[rows], kind="stable")]
        answers = [(row, user) for row, users in enumerate(features.answerers[rows]) for user in users]
        return cls(
            **probes,
            truth=memory.truth[task][rows],
            meaning=features.meaning[rows],
            time=features.time[rows],
            asker=features.asker[rows],
            answers=np.array(answers, dtype=np.int64).reshape(-1, 2),
        )

    @property
    def probes(self) -> Probes:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name.endswith("_probes")}

    def knows(self, users: np.ndarray) -> np.ndarray:
        """Whether each user asked or answered one of these questions."""
        return np.isin(users, self._tallies[-1][0])

    def about(self, questions: Features, names: "Names", constants: Constants) -> np.ndarray:
        """(Q, L, text_kinds + picture_kinds)."""
        kinds = [
            *(predict(questions.words, probe) for probe in self.word_probes),
            *(predict(questions.meaning, probe) for probe in self.meaning_probes),
            self._neighbours(questions.meaning, constants),
            *(self._threads(questions.asker, *tally) for tally in self._tallies),
            *(self._recent(questions.time, count) for count in constants.recent),
            *names.matches(questions),
            *(self._absence(questions.time, constants.fading) if constants.fading else []),
            *(predict(questions.picture, probe) for probe in self.picture_probes),
        ]
        return np.stack(kinds, axis=2, dtype=np.float16)

    @cached_property
    def _truth(self) -> sparse.csr_matrix:
        return sparse.csr_matrix(self.truth, dtype=np.float32)

    @cached_property
    def _hits(self) -> np.ndarray:
        """The places of the true cells when the labels' columns are laid end to end, after one that is before all."""
        return np.append(-1, np.flatnonzero(self.truth.T))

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

    def _neighbours(self, meaning: np.ndarray, constants: Constants) -> np.ndarray:
        """The labels of the questions nearest in meaning."""
        if not meaning.shape[1]:
            return np.zeros((len(meaning), self.truth.shape[1]))
        similarity = torch.from_numpy(meaning) @ self._meaning.T
        nearest, rows = similarity.topk(min(constants.neighbours, len(self.meaning)), sorted=False)
        starts = np.arange(len(meaning) + 1) * rows.shape[1]
        votes = (nearest / constants.temperature).softmax(1).numpy().ravel(), rows.numpy().ravel(), starts
        return (sparse.csr_matrix(votes, shape=similarity.shape) @ self._truth).toarray()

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


class Names:
    """How well a question matches each category's own name. A user's name says nothing, so experts get zeros."""

    def __init__(self, labels: Labels, reader: FeatureReader) -> None:
        named = labels.task == CATEGORIES
        names = [clean(name.rpartition(SEPARATOR)[2].replace("-", " ").replace("_", " ")) for name in labels.names]
        self.count = len(labels)
        self.constants = reader.constants
        self.meaning = reader.embed(names) if named else None
        width = sum(len(block.words) for block in reader.blocks.values())
        self.stems = []
        for block in ("stems", "title"):
            shares = sparse.dok_matrix((width, len(labels)), dtype=np.float32)
            for label, name in enumerate(names if named else []):
                columns = reader.columns(block, split(name))
                shares[columns[columns >= 0], label] = 1 / max(1, len(columns))
            self.stems.append(shares.tocsr())

    def matches(self, questions: Features) -> list[np.ndarray]:
        """The share of the name's stems in the question and in its title, and the cosine with each."""
        if self.meaning is None:
            return [np.zeros((len(questions.time), self.count))] * 4
        whole, title = np.hsplit(questions.meaning, 2)
        shares = [(questions.words.sign() @ stems).toarray() for stems in self.stems]
        with_whole = whole @ self.meaning.T / self.constants.whole_weight
        with_title = title @ self.meaning.T / self.constants.title_weight
        return [*shares, with_whole, with_title]
