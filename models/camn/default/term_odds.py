"""Naive Bayes odds that a query's terms come from a user's posts. They use all the posts, where a match uses some."""

import numpy as np
from scipy import sparse

from models.camn.arrays import Groups, row_sums

BACKGROUND_POSTS = 0.5  # added to the number of posts that have each term


class TermOdds:
    """How much more often each term is in each user's posts than in all visible posts."""

    def __init__(self, terms: sparse.csr_matrix, visible: np.ndarray, user_posts: Groups, smoothing: int) -> None:
        """`terms` is (posts, terms). A user's terms are mixed with `smoothing` terms drawn from all visible posts."""
        has_term = terms.sign()
        background = has_term.T @ visible.astype(np.float32) + BACKGROUND_POSTS
        user_count = user_posts.keys.max(initial=0) + 2  # the last user has no posts, and stands for any later one
        ones = np.ones(len(user_posts.keys), np.float32)
        is_users = sparse.csr_matrix((ones, (user_posts.keys, user_posts.values)), (user_count, len(visible)))
        counts = is_users @ has_term  # (users, terms)
        counts.sort_indices()

        # A term's log odds are its lift, which is 0 if the user never had it, less the user's penalty.
        self.penalties = np.log1p(row_sums(counts) / smoothing)
        lifts = np.log1p(counts.data * background.sum() / (smoothing * background[counts.indices]))
        keys = _row_of_entries(counts) * terms.shape[1] + counts.indices
        # One more at the end, so that every search lands on a key.
        self.keys = np.append(keys, np.iinfo(np.int64).max)
        self.lifts = np.append(lifts, np.float32(0))

    def log_odds(self, queries: sparse.csr_matrix, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For row i of `queries` and `users[i]`: the scaled sum of its terms' log odds, and the highest of them."""
        pairs = _row_of_entries(queries)
        wanted = users[pairs] * queries.shape[1] + queries.indices
        places = np.searchsorted(self.keys, wanted)
        lifts = self.lifts[places] * (self.keys[places] == wanted)
        odds = lifts - self.penalties.take(users, mode="clip")[pairs]

        sums = np.bincount(pairs, odds, len(users))
        highest = np.zeros(len(users), np.float32)
        np.maximum.at(highest, pairs, odds)
        return sums / np.sqrt(np.diff(queries.indptr) + 1), highest


def _row_of_entries(matrix: sparse.csr_matrix) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
