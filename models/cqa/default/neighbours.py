"""The labels of the remembered questions that are most like a new one, in words, meaning or picture.

Q: questions asked about, M: questions remembered, L: labels.
"""

import numpy as np
import torch
from scipy import sparse

from models.cqa.default.constants import Constants
from models.cqa.default.features import Features

ALWAYS_SEARCHED = 100  # questions; a word in no more than these is never too common


class Nearest:
    """Each question's nearest remembered ones, by a (Q, M) similarity."""

    def __init__(self, similarity: torch.Tensor, truth: sparse.csr_matrix, count: int) -> None:
        self.similarity, self.rows = similarity.topk(min(count, truth.shape[0]), sorted=False)
        self.truth = truth

    def votes(self, temperature: float) -> np.ndarray:
        """(Q, L): each label's share of them, the nearer counting for more."""
        return self._total((self.similarity / temperature).softmax(1))

    def closeness(self, temperature: float) -> np.ndarray:
        """(Q, L): a soft maximum of the similarity of those with each label. Unlike votes, it is fair to rare ones."""
        weights = (self.similarity / temperature).exp()
        least = weights.amin(1, keepdim=True)  # those that tie for the last place are an arbitrary choice
        return temperature * np.log(self._total(weights - least) + least.numpy())

    def _total(self, weights: torch.Tensor) -> np.ndarray:
        starts = np.arange(len(weights) + 1) * weights.shape[1]
        cells = weights.numpy().ravel(), self.rows.numpy().ravel(), starts
        return (sparse.csr_matrix(cells, shape=(len(weights), self.truth.shape[0])) @ self.truth).toarray()


class Search:
    """The words and pictures of a task's remembered questions, laid out for finding the nearest."""

    def __init__(self, features: Features, truth: np.ndarray, channels: int, constants: Constants) -> None:
        """Pictures are compared by their first `channels`, which are those of the best feature set."""
        self.constants = constants
        self.truth = sparse.csr_matrix(truth, dtype=np.float32)
        is_rare = features.words.getnnz(axis=0) <= max(ALWAYS_SEARCHED, constants.common_share * len(truth))
        self.by_word = (sparse.diags(is_rare.astype(np.float32)) @ features.words.T).tocsr()
        self.by_word.eliminate_zeros()
        pictures = features.picture[features.pictured]
        self.mean_picture = pictures.sum(0, dtype=np.float32) / max(1, len(pictures))
        self.pictures = torch.from_numpy(pictures[:, :channels]).float()
        self.picture_truth = self.truth[features.pictured]

    def by_words(self, words: sparse.csr_matrix, temperature: float) -> np.ndarray:
        similarity = torch.from_numpy((words @ self.by_word).toarray())
        return Nearest(similarity, self.truth, self.constants.neighbours).closeness(temperature)

    def by_picture(self, pictures: np.ndarray, temperature: float) -> np.ndarray:
        if not len(self.pictures):
            return np.zeros((len(pictures), self.truth.shape[1]))
        similarity = torch.from_numpy(pictures[:, : self.pictures.shape[1]]) @ self.pictures.T
        return Nearest(similarity, self.picture_truth, self.constants.neighbours).closeness(temperature)
