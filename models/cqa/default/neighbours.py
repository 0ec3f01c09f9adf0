"""Evidence from the labels of the past questions that are most like a new one.

Shapes: Q questions to score, N past questions, L labels.
"""

import numpy as np
import torch
from scipy import sparse

from models.cqa.default.constants import Constants
from models.cqa.default.features import Features

NEVER_COMMON = 100  # a word in at most this many questions is always searched for


class Neighbours:
    """The `count` most similar past questions of each new one, given their (Q, N) similarities."""

    def __init__(self, similarity: torch.Tensor, truth: sparse.csr_matrix, count: int) -> None:
        self.similarity, self.rows = similarity.topk(min(count, truth.shape[0]), sorted=False)
        self.truth = truth

    def votes(self, temperature: float) -> np.ndarray:
        """(Q, L): each label's share of the neighbours, where nearer ones count for more."""
        return self._sum_by_label((self.similarity / temperature).softmax(1))

    def closeness(self, temperature: float) -> np.ndarray:
        """(Q, L): a soft maximum of the similarity of the neighbours with each label.

        Unlike votes, it is fair to rare labels.
        """
        weights = (self.similarity / temperature).exp()
        # Which of the questions that tie for the last place are neighbours is arbitrary, so those add nothing.
        least = weights.amin(1, keepdim=True)
        return temperature * np.log(self._sum_by_label(weights - least) + least.numpy())

    def _sum_by_label(self, weights: torch.Tensor) -> np.ndarray:
        questions, count = weights.shape
        row_starts = np.arange(questions + 1) * count
        cells = (weights.numpy().ravel(), self.rows.numpy().ravel(), row_starts)
        weight_matrix = sparse.csr_matrix(cells, shape=(questions, self.truth.shape[0]))
        return (weight_matrix @ self.truth).toarray()


class EmbeddingIndex:
    """Finds neighbours by the dot product of dense embeddings."""

    def __init__(self, embeddings: np.ndarray, truth: np.ndarray, constants: Constants) -> None:
        self.embeddings = torch.from_numpy(embeddings).float()
        self.truth = sparse.csr_matrix(truth, dtype=np.float32)
        self.count = constants.neighbours

    def search(self, embeddings: np.ndarray) -> Neighbours:
        return Neighbours(torch.from_numpy(embeddings) @ self.embeddings.T, self.truth, self.count)


class WordIndex:
    """Finds neighbours by TF-IDF. It leaves out common words, which would slow the search."""

    def __init__(self, tfidf: sparse.csr_matrix, truth: np.ndarray, constants: Constants) -> None:
        most_questions = max(NEVER_COMMON, constants.common_share * len(truth))
        is_rare = tfidf.getnnz(axis=0) <= most_questions
        self.questions_by_word = (sparse.diags(is_rare.astype(np.float32)) @ tfidf.T).tocsr()
        self.questions_by_word.eliminate_zeros()
        self.truth = sparse.csr_matrix(truth, dtype=np.float32)
        self.count = constants.neighbours

    def search(self, tfidf: sparse.csr_matrix) -> Neighbours:
        similarity = (tfidf @ self.questions_by_word).toarray()
        return Neighbours(torch.from_numpy(similarity), self.truth, self.count)


class PictureIndex:
    """Finds neighbours among the past questions that have a picture. It compares only the given columns."""

    def __init__(self, features: Features, columns: slice, truth: np.ndarray, constants: Constants) -> None:
        pictures = features.picture_embedding[features.has_picture]
        self.mean_picture = pictures.sum(0, dtype=np.float32) / max(1, len(pictures))
        self.columns = columns
        self.index = EmbeddingIndex(pictures[:, columns], truth[features.has_picture], constants)

    def closeness(self, pictures: np.ndarray, temperature: float) -> np.ndarray:
        """As `Neighbours.closeness`, or zeros if no past question has a picture."""
        past_pictures, labels = self.index.truth.shape
        if not past_pictures:
            return np.zeros((len(pictures), labels))
        return self.index.search(pictures[:, self.columns]).closeness(temperature)
