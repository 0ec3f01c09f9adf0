"""How typical a query's terms are of a user: naive Bayes over all the user's posts, where a match sees only some."""

import numpy as np
from scipy import sparse


class Wording:
    """The terms of some posts for each user. `terms` is (posts, terms), and post `posts[i]` counts for `users[i]`."""

    def __init__(
        self, terms: sparse.csr_matrix, visible: np.ndarray, users: np.ndarray, posts: np.ndarray, smoothing: int
    ) -> None:
        """A user's terms are mixed with `smoothing` terms drawn from all visible posts."""
        used = terms.sign()
        background = used.T @ visible.astype(np.float32) + 0.5
        ones = np.ones(len(users), np.float32)
        counts = sparse.csr_matrix((ones, (users, posts)), (users.max(initial=0) + 2, len(visible))) @ used
        counts.sort_indices()
        self.dilution = np.log1p(np.asarray(counts.sum(axis=1)).ravel() / smoothing)  # the last is that of no posts
        lifts = np.log1p(counts.data * background.sum() / (smoothing * background[counts.indices]))
        owners = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        # One more at the end, so that every search lands on a key.
        self.keys = np.append(owners * terms.shape[1] + counts.indices, np.iinfo(np.int64).max)
        self.lifts = np.append(lifts, np.float32(0))

    def log_odds(self, queries: sparse.csr_matrix, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each query and its user, against all posts: those of all its terms, and of the most telling one."""
        lengths = np.diff(queries.indptr)
        pairs = np.repeat(np.arange(len(users)), lengths)
        wanted = users[pairs] * queries.shape[1] + queries.indices
        places = np.searchsorted(self.keys, wanted)
        odds = self.lifts[places] * (self.keys[places] == wanted) - self.dilution.take(users, mode="clip")[pairs]
        best = np.zeros(len(users), np.float32)
        np.maximum.at(best, pairs, odds)
        return np.bincount(pairs, odds, len(users)) / np.sqrt(lengths + 1), best
