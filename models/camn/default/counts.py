"""The evidence that compares no contents: how often, how lately and how steadily two users mention each other."""

from functools import cached_property

import numpy as np
from scipy import sparse

from models.camn.default.constants import Constants
from models.camn.default.vectors import Vectors
from models.camn.history import View, at

Columns = dict[str, np.ndarray]


class Counts:
    """Tallies of one view, made once for all its queries. `posts` are the vectors of the whole history."""

    def __init__(self, view: View, posts: Vectors, by_time: bool, constants: Constants) -> None:
        self.view, self.posts, self.by_time, self.constants = view, posts, by_time, constants
        count = len(view.history)
        # Measured from the end of what is visible, never from the query: a draft has no time yet.
        self.ages = (np.flatnonzero(view.visible).max(initial=0) - np.arange(count)).clip(0) / count * by_time

    def columns(self, authors: np.ndarray, users: np.ndarray) -> Columns:
        """A value in each column for each (author, user)."""
        columns: Columns = {}
        for life, (tally, mentioned, mentioning, written) in self._decayed.items():
            sums = {
                "author mentions user": at(tally, authors, users),
                "user mentions author": at(tally, users, authors),
                "anyone mentions user": mentioned[users],
                "author mentions anyone": mentioning[authors],
                "user posts": written[users],
            }
            columns |= {f"{name} {life}": np.log(0.1 + value) for name, value in sums.items()}
        latest = at(self.view.latest, authors, users).astype(np.int64)
        columns["last mention"] = -np.log(0.01 + np.where(latest > 0, self.ages[latest - 1], 1))
        columns["authors who mention user"] = np.log1p(self._reach[users])
        return columns

    def ties(self, authors: np.ndarray, users: np.ndarray) -> Columns:
        """More columns for each (author, user), on the author's own clock and from the users around the two."""
        columns = {name: np.log(0.1 + at(tally, authors, users)) for name, tally in self._ties.items()}
        latest = at(self.view.latest, authors, users).astype(np.int64)
        columns["author's last mention"] = -np.log(0.01 + np.where(latest > 0, self.author_ages[latest - 1], 1))
        distinct, rows = np.unique(authors, return_inverse=True)
        two_steps = self._steps[distinct] @ self._steps
        two_steps.sort_indices()
        columns["friends of friends"] = np.log(1e-4 + at(two_steps, rows, users))
        return columns

    def habits(self, queries: Vectors, rows: np.ndarray, authors: np.ndarray, users: np.ndarray) -> Columns:
        """Whether each query (by its row) has the form of the author's posts to the user: its length, and a picture."""
        with_picture, lengths = (at(tally, authors, users) for tally in self._forms)
        mentions = at(self.view.counts, authors, users)
        has_picture, length = queries.has_picture[rows], queries.log_lengths[rows]
        return {
            "mentions in this form": np.log(0.1 + np.where(has_picture, with_picture, mentions - with_picture)),
            "share with a picture": with_picture / (mentions + 1),
            "has a picture": has_picture,
            "length": length,
            "usual length": -np.abs(length * mentions - lengths) / (mentions + 1),
        }

    @cached_property
    def author_ages(self) -> np.ndarray:
        """For each post, the share of its author's visible posts that came after it. Authors post at their own pace."""
        posts = np.flatnonzero(self.view.visible)
        posts = posts[np.argsort(self.view.history.authors[posts], kind="stable")]
        authors = self.view.history.authors[posts]
        later = np.searchsorted(authors, authors, side="right") - 1 - np.arange(len(posts))
        ages = np.zeros(len(self.ages))
        ages[posts] = later / np.bincount(authors)[authors]
        return ages * self.by_time

    @cached_property
    def together(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(first, second, post), in post order: the post mentions the first user, and names or is by the second."""
        view = self.view
        is_small = np.bincount(view.posts)[view.posts] <= self.constants.largest_group
        parts = [np.stack([view.users, view.authors, view.posts])]
        for step in range(1, self.constants.largest_group):  # a post's mentions lie side by side
            one = np.flatnonzero((view.posts[step:] == view.posts[:-step]) & is_small[step:])
            parts.append(np.stack([view.users[one], view.users[one + step], view.posts[one]]))
            parts.append(parts[-1][[1, 0, 2]])
        found = np.hstack(parts)
        first, second, posts = found[:, np.argsort(found[2], kind="stable")]
        return first, second, posts

    @cached_property
    def _decayed(self) -> dict[float, tuple[sparse.csr_matrix, np.ndarray, np.ndarray, np.ndarray]]:
        """By half-life: mentions by pair, by user and by author, and posts by author."""
        view, found = self.view, {}
        for life in (np.inf, *self.constants.half_lives):
            weights = 0.5 ** (self.ages / life)
            found[life] = (
                view.tally(weights[view.posts]),
                np.bincount(view.users, weights[view.posts], view.size),
                np.bincount(view.authors, weights[view.posts], view.size),
                np.bincount(view.history.authors, weights * view.visible, view.size),
            )
        return found

    @cached_property
    def _reach(self) -> np.ndarray:
        return np.bincount(self.view.counts.indices, minlength=self.view.size)

    @cached_property
    def _ties(self) -> dict[str, sparse.csr_matrix]:
        view = self.view
        ages = self.author_ages[view.posts]
        ties = {f"author's clock {life}": view.tally(0.5 ** (ages / life)) for life in self.constants.half_lives}
        periods = self.constants.periods
        keys = (view.authors * view.size + view.users) * periods + (ages * periods).astype(np.int64)
        _, period, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        ties["periods"] = view.tally(1 / sizes[period])
        ties["recent periods"] = view.tally(0.5 ** (ages / self.constants.recent) / sizes[period])
        ties["mentions alone"] = view.tally(1 / np.bincount(view.posts)[view.posts])
        first, second, _ = self.together
        ties["together"] = sparse.csr_matrix((np.ones(len(first)), (first, second)), shape=view.counts.shape)
        return ties

    @cached_property
    def _steps(self) -> sparse.csr_matrix:
        """(user, user): the chance of a step from one to the other, along mentions in either direction."""
        links = (self.view.counts + self.view.counts.T).sqrt()
        return (sparse.diags(1 / np.asarray(links.sum(axis=1)).ravel().clip(1)) @ links).tocsr()

    @cached_property
    def _forms(self) -> list[sparse.csr_matrix]:
        forms = self.posts.has_picture.astype(float), self.posts.log_lengths
        return [self.view.tally(values[self.view.posts]) for values in forms]
