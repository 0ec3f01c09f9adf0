"""Posts as unit vectors in several channels. The TF-IDF channels are sparse; text embeddings and pictures are dense."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from models.text.tfidf import product

# The channels, by the names under which a run saves them.
WORDS = "words"
WORD_PAIRS = "pairs"
CAPITALS = "capitals"
TEXT_EMBEDDING = "meaning"
PICTURE = "picture"
NO_VECTOR = -1


@dataclass
class DenseChannel:
    """The vectors of one dense channel. A post without one, as most are for pictures, takes no room."""

    values: np.ndarray  # (vectors, width) float16
    rows: np.ndarray  # each post's row of `values`, or NO_VECTOR

    @classmethod
    def of(cls, values: np.ndarray, posts: np.ndarray, post_count: int) -> "DenseChannel":
        """`values[i]` belongs to post `posts[i]`. A row of zeros is no vector."""
        is_vector = values.any(axis=1)
        rows = np.full(post_count, NO_VECTOR, np.int32)
        rows[posts[is_vector]] = np.arange(is_vector.sum())
        return cls(values[is_vector].astype(np.float16, copy=False), rows)

    def __getitem__(self, posts: np.ndarray) -> "DenseChannel":
        return DenseChannel(self.values, self.rows[posts])

    def followed_by(self, other: "DenseChannel") -> "DenseChannel":
        other_rows = np.where(other.rows == NO_VECTOR, NO_VECTOR, other.rows + len(self.values))
        return DenseChannel(np.concatenate([self.values, other.values]), np.concatenate([self.rows, other_rows]))

    def present(self) -> tuple[np.ndarray, np.ndarray]:
        """The posts that have a vector, and their vectors."""
        posts = np.flatnonzero(self.rows != NO_VECTOR)
        return posts, self.values.take(self.rows[posts], axis=0)

    def compacted(self) -> "DenseChannel":
        """A copy without the vectors that no post uses."""
        posts, values = self.present()
        return DenseChannel.of(values, posts, len(self.rows))


@dataclass
class PostVectors:
    """Some posts' vectors in every channel. A post matches nothing in a channel in which it has no vector."""

    lexical: dict[str, sparse.csr_matrix]  # (posts, terms) TF-IDF
    dense: dict[str, DenseChannel]

    def __getitem__(self, posts: np.ndarray) -> "PostVectors":
        lexical = {name: matrix[posts] for name, matrix in self.lexical.items()}
        dense = {name: channel[posts] for name, channel in self.dense.items()}
        return PostVectors(lexical, dense)

    @property
    def channels(self) -> list[str]:
        return [*self.lexical, *self.dense]

    @property
    def dense_widths(self) -> dict[str, int]:
        return {name: channel.values.shape[1] for name, channel in self.dense.items()}

    @property
    def has_picture(self) -> np.ndarray:
        if PICTURE not in self.dense:
            return np.zeros(self.lexical[WORDS].shape[0], bool)
        return self.dense[PICTURE].rows != NO_VECTOR

    @property
    def log_lengths(self) -> np.ndarray:
        """The log of one plus each post's number of distinct known words."""
        return np.log1p(np.diff(self.lexical[WORDS].indptr))

    def similarities(self, others: "PostVectors") -> np.ndarray:
        """(channels, these posts, the others): the cosine of every two."""
        lexical = [_sparse_cosines(matrix, others.lexical[name]) for name, matrix in self.lexical.items()]
        dense = [_dense_cosines(channel, others.dense[name]) for name, channel in self.dense.items()]
        return np.stack([*lexical, *dense])


def normalise(rows: np.ndarray) -> np.ndarray:
    """Scale the rows to unit length, in place. A row of zeros stays zeros."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.maximum(lengths, 1e-6)[:, None]
    return rows


def _sparse_cosines(queries: sparse.csr_matrix, posts: sparse.csr_matrix) -> np.ndarray:
    """queries @ posts.T over the queries' own terms, so that the cost hardly grows with the vocabulary."""
    terms, term_places = np.unique(queries.indices, return_inverse=True)
    query_of_entry = np.repeat(np.arange(queries.shape[0]), np.diff(queries.indptr))
    weights = np.zeros((1 + len(terms), queries.shape[0]), np.float32)  # row 0 stands for every other term
    weights[1 + term_places, query_of_entry] = queries.data

    row_of_term = np.zeros(posts.shape[1], np.int32)
    row_of_term[terms] = np.arange(1, len(weights))
    shape = posts.shape[0], len(weights)
    narrow_posts = sparse.csr_matrix((posts.data, row_of_term.take(posts.indices), posts.indptr), shape)
    return product(narrow_posts, weights).T


def _dense_cosines(queries: DenseChannel, posts: DenseChannel) -> np.ndarray:
    cosines = np.zeros((len(queries.rows), len(posts.rows)), np.float32)
    rows, query_values = queries.present()
    if len(rows):
        columns, post_values = posts.present()
        # torch converts float16 many times faster than numpy does.
        products = torch.from_numpy(query_values).float() @ torch.from_numpy(post_values).float().T
        cosines[np.ix_(rows, columns)] = products.numpy()
    return cosines
