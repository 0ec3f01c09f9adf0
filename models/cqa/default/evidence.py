"""The network's input: numbers that say how well each label suits each question, judged by past questions.

Shapes: Q questions to score, N past questions, L labels.
"""

from dataclasses import dataclass

import numpy as np

from models.cqa.default.constants import Constants
from models.cqa.default.features import NOBODY, FeatureReader, Features
from models.cqa.default.history import Timeline, UserHistory
from models.cqa.default.names import NameMatcher
from models.cqa.default.neighbours import EmbeddingIndex, PictureIndex, WordIndex
from models.cqa.default.probes import Probes
from models.cqa.default.questions import LabelledQuestions
from models.cqa.default.ridge import predict_ridge
from models.training.loader import in_order

QUESTIONS_AT_ONCE = 1024  # bounds the (Q, N) similarities


@dataclass
class EvidenceBuilder:
    """Computes one task's evidence for new questions, from the probes and from indexes of the past questions."""

    constants: Constants
    probes: Probes
    askers: UserHistory  # of the questions that each user asked
    participants: UserHistory  # of the questions that each user asked or answered
    timeline: Timeline
    text_index: EmbeddingIndex
    word_index: WordIndex | None = None  # runs of format 1 have neither of these two
    picture_index: PictureIndex | None = None

    @classmethod
    def of(cls, probes: Probes, past: LabelledQuestions, task: str, reader: FeatureReader) -> "EvidenceBuilder":
        constants = reader.constants
        rows = past.oldest_first(past.labelled_rows(task))
        features = past.features.take(rows)
        truth = past.truth[task][rows]
        answers = [(row, user) for row, users in enumerate(features.answerers) for user in users]
        askers, participants = _user_histories(features.asker, np.array(answers, dtype=np.int64), truth)
        best_picture_set = next(iter(reader.picture_columns.values()), slice(0))
        return cls(
            constants,
            probes,
            askers,
            participants,
            Timeline(features.time, truth),
            EmbeddingIndex(features.text_embedding, truth, constants),
            WordIndex(features.tfidf, truth, constants),
            PictureIndex(features, best_picture_set, truth, constants),
        )

    @classmethod
    def from_format_1(cls, arrays: dict[str, np.ndarray], constants: Constants) -> "EvidenceBuilder":
        """A run of format 1 saved a few arrays for each task, oldest question first, in place of its questions."""
        truth = arrays["truth"]
        askers, participants = _user_histories(arrays["asker"], arrays["answers"], truth)
        return cls(
            constants,
            Probes.restore(arrays),
            askers,
            participants,
            Timeline(arrays["time"], truth),
            EmbeddingIndex(arrays["meaning"], truth, constants),
        )

    def build(self, questions: Features, names: NameMatcher) -> np.ndarray:
        """(Q, L, text_kinds + picture_kinds), in float16. Saved networks depend on the order of the last axis."""
        parts = []
        for rows in in_order(len(questions), QUESTIONS_AT_ONCE):
            part = questions.take(rows)
            kinds = self._from_text(part, names) + self._from_picture(part, names)
            parts.append(np.stack(kinds, axis=2, dtype=np.float16))
        return np.concatenate(parts)

    def _from_text(self, questions: Features, names: NameMatcher) -> list[np.ndarray]:
        """A (Q, L) array for each kind of evidence from the text and the history."""
        constants = self.constants
        kinds = predict_ridge(questions.tfidf, self.probes.tfidf)
        kinds += predict_ridge(questions.text_embedding, self.probes.text_embedding)

        neighbours = self.text_index.search(questions.text_embedding)
        votes = neighbours.votes(constants.temperature)
        has_encoder = questions.text_embedding.shape[1] > 0  # without one, the neighbours are arbitrary
        kinds.append(votes if has_encoder else np.zeros_like(votes))

        kinds.append(self.askers.label_rates(questions.asker))
        kinds.append(self.participants.label_rates(questions.asker))
        kinds += [self.timeline.recent_rates(questions.time, count) for count in constants.recent]
        kinds += names.text_matches(questions)

        if self.word_index:
            word_temperature, embedding_temperature, _ = constants.closeness
            kinds.append(self.word_index.search(questions.tfidf).closeness(word_temperature))
            kinds.append(neighbours.closeness(embedding_temperature))
        if constants.fading:
            kinds += self._absence(questions.time)  # last, where the network looks for it
        return kinds

    def _from_picture(self, questions: Features, names: NameMatcher) -> list[np.ndarray]:
        """A (Q, L) array for each kind of evidence from the picture."""
        pictures = questions.picture_embedding
        kinds = predict_ridge(pictures, self.probes.picture_embedding)
        if self.picture_index:
            _, _, temperature = self.constants.closeness
            kinds.append(self.picture_index.closeness(pictures, temperature))
            kinds += names.picture_matches(pictures - self.picture_index.mean_picture)
        return kinds

    def _absence(self, times: np.ndarray) -> list[np.ndarray]:
        """The log of how long each label has gone unused, and minus the log of the chance that it is still in use."""
        questions_since = self.timeline.questions_since_last_use(times)
        missed_uses = questions_since * self.timeline.base_rates
        return [np.log1p(questions_since), np.log1p(np.square(missed_uses / self.constants.fading))]


def _user_histories(askers: np.ndarray, answers: np.ndarray, truth: np.ndarray) -> tuple[UserHistory, UserHistory]:
    """The histories of asking, and of asking or answering. `answers` holds pairs of a question's row and a user."""
    asked_rows = np.flatnonzero(askers != NOBODY)
    answered_rows, answerers = answers.reshape(-1, 2).T
    participants = np.concatenate([askers[asked_rows], answerers])
    joined_rows = np.concatenate([asked_rows, answered_rows])
    return UserHistory(askers[asked_rows], asked_rows, truth), UserHistory(participants, joined_rows, truth)
