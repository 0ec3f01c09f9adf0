"""Linear probes: ridge regressions from each kind of feature to a task's labels."""

from dataclasses import dataclass, fields

import numpy as np

from models.cqa.default.constants import Constants
from models.cqa.default.questions import LabelledQuestions
from models.cqa.default.ridge import fit_ridge

SAVED_NAMES = {"tfidf": "word_probes", "text_embedding": "meaning_probes", "picture_embedding": "picture_probes"}


@dataclass
class Probes:
    """The weights that `fit_ridge` gives for each field of Features, as (penalties, features + 1, labels)."""

    tfidf: np.ndarray
    text_embedding: np.ndarray
    picture_embedding: np.ndarray

    @classmethod
    def fit(cls, questions: LabelledQuestions, task: str, constants: Constants, first_label: int = 0) -> "Probes":
        """Probes for the task's labels from `first_label` on."""
        rows = questions.labelled_rows(task)
        features = questions.features.take(rows).astype(np.float32)
        truth = questions.truth[task][rows, first_label:]
        pictures = features.picture_embedding[features.has_picture]
        return cls(
            tfidf=fit_ridge(features.tfidf, truth, constants.penalties),
            text_embedding=fit_ridge(features.text_embedding, truth, constants.penalties),
            picture_embedding=fit_ridge(pictures, truth[features.has_picture], constants.penalties),
        )

    def followed_by(self, more: "Probes") -> "Probes":
        """Probes for these labels and then for those of `more`."""
        names = [field.name for field in fields(self)]
        return Probes(**{name: np.dstack([getattr(self, name), getattr(more, name)]) for name in names})

    def arrays(self) -> dict[str, np.ndarray]:
        return {saved_name: getattr(self, name) for name, saved_name in SAVED_NAMES.items()}

    @classmethod
    def restore(cls, arrays: dict[str, np.ndarray]) -> "Probes":
        return cls(**{name: arrays[saved_name] for name, saved_name in SAVED_NAMES.items()})
