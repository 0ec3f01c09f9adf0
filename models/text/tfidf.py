"""TF-IDF over lists of words, with a state that is plain data, and products with its sparse rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse


class Tfidf:
    """A list of words, each with its inverse document frequency."""

    def __init__(self, words: Sequence[str], idf: np.ndarray) -> None:
        self.words = list(words)
        self.idf = np.asarray(idf, dtype=np.float32)
        self.numbers = {word: number for number, word in enumerate(self.words)}

    @classmethod
    def fit(cls, texts: Sequence[Sequence[str]], min_count: int = 1, max_size: int | None = None) -> "Tfidf":
        """Keep the words that are in at least `min_count` texts, the commonest first."""
        counts = Counter(chain.from_iterable(map(dict.fromkeys, texts))).most_common(max_size)
        kept = {word: count for word, count in counts if count >= min_count}
        return cls(list(kept), inverse_frequency(np.array(list(kept.values())), len(texts)))

    def add(self, words: Sequence[str]) -> None:
        """Append these words, each with a weight of 1."""
        self.numbers.update((word, number) for number, word in enumerate(words, len(self.words)))
        self.words += words
        self.idf = np.append(self.idf, np.ones(len(words), np.float32))

    def counts(self, texts: Sequence[Sequence[str]]) -> sparse.csr_matrix:
        """(texts, words): how often each word occurs."""
        columns = np.fromiter(map(self.numbers.get, chain.from_iterable(texts), repeat(-1)), int)
        rows = np.repeat(np.arange(len(texts)), np.array([len(text) for text in texts], int))
        known = columns >= 0
        ones = np.ones(known.sum(), dtype=np.float32)
        shape = (len(texts), len(self.words))
        return sparse.csr_matrix((ones, (rows[known], columns[known])), shape=shape)

    def transform(self, texts: Sequence[Sequence[str]]) -> sparse.csr_matrix:
        """(texts, words): (1 + log count) * idf, each row of unit length."""
        matrix = self.counts(texts)
        matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        return unit_rows(matrix)


def inverse_frequency(counts: np.ndarray, texts: int) -> np.ndarray:
    """The IDF of each word, from the number of texts that have it and the number of texts in all."""
    return np.log((1 + texts) / (1 + counts)) + 1


def unit_rows(matrix: sparse.csr_matrix) -> sparse.csr_matrix:
    """Scale each row to unit length, in place."""
    lengths = np.sqrt(np.asarray(matrix.power(2).sum(axis=1)).ravel())
    matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
    return matrix


def product(matrix: np.ndarray | sparse.csr_matrix, dense: np.ndarray) -> np.ndarray:
    """matrix @ dense, in float32."""
    if isinstance(matrix, np.ndarray):
        return matrix @ dense
    # A sparse product is a weighted sum of rows, and PyTorch's kernel for that is four times as fast as SciPy's.
    columns, starts, values = map(torch.from_numpy, (matrix.indices, matrix.indptr[:-1], matrix.data))
    table = torch.from_numpy(np.ascontiguousarray(dense))
    return F.embedding_bag(columns, table, starts, mode="sum", per_sample_weights=values).numpy()


def sparse_state(matrix: sparse.csr_matrix) -> dict[str, np.ndarray]:
    return {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": np.array(matrix.shape)}


def sparse_from(state: Mapping[str, Any]) -> sparse.csr_matrix:
    data, indices, indptr, shape = (np.asarray(state[name]) for name in ("data", "indices", "indptr", "shape"))
    return sparse.csr_matrix((data, indices, indptr), tuple(shape))
