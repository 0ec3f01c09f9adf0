"""Posts as unit vectors in up to four channels: words, word pairs, meaning and picture."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from models.text.tfidf import product


@dataclass
class Dense:
    """One channel's vectors. Most posts have no picture, so only those that have a vector take room."""

    values: np.ndarray  # (vectors, width) float16
    rows: np.ndarray  # each post's row of `values`, or -1

    @classmethod
    def of(cls, values: np.ndarray, posts: np.ndarray, count: int) -> "Dense":
        """The values of some of `count` posts. A row of zeros is no vector."""
        present = values.any(axis=1)
        rows = np.full(count, -1, np.int32)
        rows[posts[present]] = np.arange(present.sum())
        return cls(values[present].astype(np.float16, copy=False), rows)

    def __getitem__(self, posts: np.ndarray) -> "Dense":
        return Dense(self.values, self.rows[posts])

    def __add__(self, other: "Dense") -> "Dense":
        """These posts, then the others."""
        later = np.where(other.rows < 0, -1, other.rows + len(self.values))
        return Dense(np.concatenate([self.values, other.values]), np.concatenate([self.rows, later]))

    def present(self) -> tuple[np.ndarray, np.ndarray]:
        """The posts that have a vector, and their vectors."""
        posts = np.flatnonzero(self.rows >= 0)
        return posts, self.values.take(self.rows[posts], axis=0)

    def without(self, dropped: np.ndarray) -> "Dense":
        """A copy that holds nothing of the marked posts, nor any vector that no post has."""
        posts, values = Dense(self.values, np.where(dropped, -1, self.rows)).present()
        return Dense.of(values, posts, len(self.rows))


@dataclass
class Vectors:
    """One row per post. A post matches nothing in a channel that it lacks."""

    lexical: dict[str, sparse.csr_matrix]
    dense: dict[str, Dense]

    def __getitem__(self, rows: np.ndarray) -> "Vectors":
        lexical = {name: x[rows] for name, x in self.lexical.items()}
        return Vectors(lexical, {name: x[rows] for name, x in self.dense.items()})

    @property
    def channels(self) -> list[str]:
        return [*self.lexical, *self.dense]

    @property
    def widths(self) -> dict[str, int]:
        """Of the dense channels."""
        return {name: x.values.shape[1] for name, x in self.dense.items()}

    @property
    def has_picture(self) -> np.ndarray:
        if "picture" not in self.dense:
            return np.zeros(self.lexical["words"].shape[0], bool)
        return self.dense["picture"].rows >= 0

    @property
    def log_lengths(self) -> np.ndarray:
        """In distinct known words."""
        return np.log1p(np.diff(self.lexical["words"].indptr))

    def similarities(self, posts: "Vectors") -> np.ndarray:
        """(channels, these, posts)"""
        lexical = [_overlap(x, posts.lexical[name]) for name, x in self.lexical.items()]
        return np.stack([*lexical, *(_cosines(x, posts.dense[name]) for name, x in self.dense.items())])


def _overlap(queries: sparse.csr_matrix, posts: sparse.csr_matrix) -> np.ndarray:
    """queries @ posts.T over the queries' own terms, so that the cost hardly grows with the vocabulary."""
    terms, columns = np.unique(queries.indices, return_inverse=True)
    table = np.zeros((1 + len(terms), queries.shape[0]), np.float32)  # row 0 stands for every other term
    table[1 + columns, np.repeat(np.arange(queries.shape[0]), np.diff(queries.indptr))] = queries.data
    places = np.zeros(posts.shape[1], np.int32)
    places[terms] = np.arange(1, len(table))
    narrow = sparse.csr_matrix((posts.data, places.take(posts.indices), posts.indptr), (posts.shape[0], len(table)))
    return product(narrow, table).T


def _cosines(queries: Dense, posts: Dense) -> np.ndarray:
    found = np.zeros((len(queries.rows), len(posts.rows)), np.float32)
    rows, left = queries.present()
    if len(rows):
        columns, right = posts.present()
        # torch converts float16 many times faster than numpy does.
        found[np.ix_(rows, columns)] = (torch.from_numpy(left).float() @ torch.from_numpy(right).float().T).numpy()
    return found
