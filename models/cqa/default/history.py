"""Evidence from who asked a question and when.

Shapes: Q questions to score, N past questions, L labels.
"""

import numpy as np
from scipy import sparse


class UserHistory:
    """Counts the labels of the past questions that each user took part in."""

    def __init__(self, users: np.ndarray, rows: np.ndarray, truth: np.ndarray) -> None:
        """`users[i]` took part in the question whose labels are `truth[rows[i]]`."""
        self.users, user_rows = np.unique(users, return_inverse=True)
        self.base_rates = truth.mean(0)
        # The last row stays empty, and stands for every unknown user.
        shape = (len(self.users) + 1, len(truth))
        took_part = sparse.csr_matrix((np.ones(len(rows)), (user_rows, rows)), shape=shape)
        self.label_counts = took_part @ sparse.csr_matrix(truth, dtype=np.float32)
        self.question_counts = np.asarray(took_part.sum(1))

    def knows(self, users: np.ndarray) -> np.ndarray:
        # Unlike np.isin, a binary search does not sort all users again for each call.
        return np.searchsorted(self.users, users, side="right") > np.searchsorted(self.users, users)

    def label_rates(self, users: np.ndarray) -> np.ndarray:
        """(Q, L): the share of each user's questions that had each label."""
        rows = np.where(self.knows(users), np.searchsorted(self.users, users), len(self.users))
        return _smoothed_rates(self.label_counts[rows].toarray(), self.question_counts[rows], self.base_rates)


class Timeline:
    """Says which labels were in use before a given time: who was active, and which topics were current."""

    def __init__(self, times: np.ndarray, truth: np.ndarray) -> None:
        """The past questions come oldest first."""
        self.times = times
        self.truth = sparse.csr_matrix(truth, dtype=np.float32)
        self.base_rates = truth.mean(0)
        # Each use of a label has the key label * N + row, so that one sorted array serves all labels.
        labels, rows = np.nonzero(truth.T)
        last_row_of_time = np.searchsorted(times, times, side="right") - 1  # the order within one time means nothing
        keys = labels * len(times) + last_row_of_time[rows]
        self.use_keys = np.append(-1, keys)  # with -1 first, every search finds an earlier key

    def recent_rates(self, times: np.ndarray, count: int) -> np.ndarray:
        """(Q, L): each label's share of the last `count` questions that were asked strictly before each time."""
        rows = self._questions_before(times) - np.arange(1, count + 1)  # (Q, count)
        exists = rows >= 0
        queries, _ = np.nonzero(exists)
        shape = (len(times), len(self.times))
        is_recent = sparse.csr_matrix((np.ones(len(queries)), (queries, rows[exists])), shape=shape)
        label_counts = (is_recent @ self.truth).toarray()
        return _smoothed_rates(label_counts, np.asarray(is_recent.sum(1)), self.base_rates)

    def questions_since_last_use(self, times: np.ndarray) -> np.ndarray:
        """(Q, L): how many questions had been asked at each time since each label was last used.

        It counts questions and not days, so that a run which is merely old does not conclude that everyone has left.
        """
        questions_before = self._questions_before(times)
        labels = np.arange(self.truth.shape[1])
        keys = labels * len(self.times) + questions_before
        last_use = self.use_keys[np.searchsorted(self.use_keys, keys) - 1]
        return np.minimum(keys - last_use - 1, questions_before)  # a key further back belongs to another label

    def _questions_before(self, times: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.times, times)[:, None]  # (Q, 1)


def _smoothed_rates(label_counts: np.ndarray, question_counts: np.ndarray, base_rates: np.ndarray) -> np.ndarray:
    """Each label's share of some questions, after adding one average question to them."""
    return (label_counts + base_rates) / (question_counts + 1)
