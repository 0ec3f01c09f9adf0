"""The evidence about an author and a user: how often, how lately and how steadily they mention each other."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from models.camn.arrays import entries, row_sums
from models.camn.default.constants import Constants
from models.camn.default.typicality import typicality
from models.camn.default.vectors import TEXT_EMBEDDING, PostVectors
from models.camn.history import View

Columns = dict[str, np.ndarray]  # features by name, each with a value for every pair
# These are added before taking a log, so that zero is not infinitely far from the other values.
COUNT_FLOOR = 0.1
AGE_FLOOR = 0.01
CHANCE_FLOOR = 1e-4
MICROSECONDS_IN_DAY = 86_400_000_000


class DecayedCounts(NamedTuple):
    """Counts in which a post's weight halves with each half-life of its age."""

    by_pair: sparse.csr_matrix  # (author, user) mentions
    received: np.ndarray  # mentions of each user
    given: np.ndarray  # mentions by each author
    written: np.ndarray  # posts by each author


class SharedPosts(NamedTuple):
    """In post order: `posts[i]` mentions `mentioned[i]`, and also mentions or is written by `others[i]`."""

    mentioned: np.ndarray
    others: np.ndarray
    posts: np.ndarray


class Counts:
    """The counts of one view, made once for all its queries. `posts` are the vectors of the whole history."""

    def __init__(self, view: View, posts: PostVectors, by_time: bool, constants: Constants) -> None:
        self.view = view
        self.posts = posts
        self.by_time = by_time
        self.constants = constants

    def basic_columns(self, authors: np.ndarray, users: np.ndarray) -> Columns:
        """For each (author, user): mentions in both directions and by anyone, at each half-life."""
        columns: Columns = {}
        for half_life, counts in self._decayed_counts.items():
            sums = {
                "author mentions user": entries(counts.by_pair, authors, users),
                "user mentions author": entries(counts.by_pair, users, authors),
                "anyone mentions user": counts.received[users],
                "author mentions anyone": counts.given[authors],
                "user posts": counts.written[users],
            }
            columns |= {f"{name} {half_life}": _log_count(values) for name, values in sums.items()}
        columns["last mention"] = self._recency(authors, users, self.ages)
        columns["authors who mention user"] = np.log1p(self.view.mentioner_counts[users])
        return columns

    def tie_columns(self, authors: np.ndarray, users: np.ndarray) -> Columns:
        """For each (author, user): recency among the author's own posts, steadiness, and links through others."""
        columns = {name: _log_count(entries(counts, authors, users)) for name, counts in self._tie_counts.items()}
        columns["author's last mention"] = self._recency(authors, users, self.ages_by_author)
        distinct_authors, rows = np.unique(authors, return_inverse=True)
        two_steps = self._step_chances[distinct_authors] @ self._step_chances
        two_steps.sort_indices()
        columns["friends of friends"] = np.log(CHANCE_FLOOR + entries(two_steps, rows, users))
        mentions = entries(self.view.mention_counts, authors, users)
        for name, sums in self._summed_typicality.items():
            columns[name] = entries(sums, authors, users) / np.sqrt(mentions * (mentions + 1)).clip(1)
        return columns

    def form_columns(self, queries: PostVectors, rows: np.ndarray, authors: np.ndarray, users: np.ndarray) -> Columns:
        """Whether the query in each of `rows` is like the author's posts to the user in length and having a picture."""
        has_picture = queries.has_picture[rows]
        length = queries.log_lengths[rows]
        mentions = entries(self.view.mention_counts, authors, users)
        with_picture = entries(self._mentions_with_picture, authors, users)
        summed_lengths = entries(self._summed_lengths, authors, users)
        return {
            "mentions in this form": _log_count(np.where(has_picture, with_picture, mentions - with_picture)),
            "share with a picture": with_picture / (mentions + 1),
            "has a picture": has_picture,
            "length": length,
            "usual length": -np.abs(length * mentions - summed_lengths) / (mentions + 1),
        }

    @cached_property
    def ages(self) -> np.ndarray:
        """For each post, the visible posts that came after it, as a share of the history. Without times, all are 0."""
        # Measured from the last visible post, never from the query: a draft has no time yet.
        last_visible = np.flatnonzero(self.view.visible).max(initial=0)
        post_count = len(self.view.history)
        later_posts = (last_visible - np.arange(post_count)).clip(0)
        return later_posts / post_count * self.by_time

    @cached_property
    def ages_by_author(self) -> np.ndarray:
        """For each post, the share of its author's visible posts that came after it. Authors post at their own pace."""
        history = self.view.history
        visible = np.flatnonzero(self.view.visible)
        posts = visible[np.argsort(history.authors[visible], kind="stable")]
        authors = history.authors[posts]
        authors_last = np.searchsorted(authors, authors, side="right") - 1
        later_posts = authors_last - np.arange(len(posts))
        ages = np.zeros(len(history))
        ages[posts] = later_posts / np.bincount(authors)[authors]
        return ages * self.by_time

    @cached_property
    def shared_posts(self) -> SharedPosts:
        users = self.view.mention_users
        posts = self.view.mention_posts
        is_small_group = self._group_sizes <= self.constants.largest_group
        parts = [SharedPosts(users, self.view.mention_authors, posts)]
        # A post's mentions are adjacent, so any two of them are at one of these distances.
        for distance in range(1, self.constants.largest_group):
            first = np.flatnonzero((posts[distance:] == posts[:-distance]) & is_small_group[distance:])
            second = first + distance
            parts.append(SharedPosts(users[first], users[second], posts[first]))
            parts.append(SharedPosts(users[second], users[first], posts[first]))
        joined = SharedPosts(*np.hstack(parts))
        order = np.argsort(joined.posts, kind="stable")
        return SharedPosts(*(column[order] for column in joined))

    def _recency(self, authors: np.ndarray, users: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Minus the log of the age of the author's last mention of the user. With no mention, the age is 1."""
        last_posts = entries(self.view.last_mentions, authors, users).astype(np.int64) - 1
        return -np.log(AGE_FLOOR + np.where(last_posts >= 0, ages[last_posts], 1))

    @cached_property
    def _decayed_counts(self) -> dict[float, DecayedCounts]:
        view = self.view
        counts = {}
        for half_life in (np.inf, *self.constants.half_lives):
            post_weights = decay(self.ages, half_life)
            mention_weights = post_weights[view.mention_posts]
            counts[half_life] = DecayedCounts(
                by_pair=view.sum_by_pair(mention_weights),
                received=np.bincount(view.mention_users, mention_weights, view.user_count),
                given=np.bincount(view.mention_authors, mention_weights, view.user_count),
                written=np.bincount(view.history.authors, post_weights * view.visible, view.user_count),
            )
        return counts

    @cached_property
    def _tie_counts(self) -> dict[str, sparse.csr_matrix]:
        """(author, user) matrices, by feature name."""
        view = self.view
        ages = self.ages_by_author[view.mention_posts]
        counts = {f"author's clock {life}": view.sum_by_pair(decay(ages, life)) for life in self.constants.half_lives}
        days = self._days_before_last_post()
        counts |= {f"{life} days": view.sum_by_pair(decay(days, life)) for life in self.constants.half_lives_in_days}

        # All of a pair's mentions in one period count as one.
        periods = (ages * self.constants.periods).astype(np.int64)
        keys = view.pair_keys(view.mention_authors, view.mention_users) * self.constants.periods + periods
        _, key_of_mention, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
        in_same_period = key_counts[key_of_mention]
        counts["periods"] = view.sum_by_pair(1 / in_same_period)
        counts["recent periods"] = view.sum_by_pair(decay(ages, self.constants.recent) / in_same_period)

        counts["mentions alone"] = view.sum_by_pair(1 / self._group_sizes)
        shared = self.shared_posts
        ones = np.ones(len(shared.posts))
        counts["together"] = sparse.csr_matrix((ones, (shared.mentioned, shared.others)), view.mention_counts.shape)
        return counts

    def _days_before_last_post(self) -> np.ndarray:
        """For each mention, the days from it to its author's last visible post. Without times, all are 0."""
        view = self.view
        visible = np.flatnonzero(view.visible)
        last_posts = np.zeros(view.user_count, np.int64)
        np.maximum.at(last_posts, view.history.authors[visible], visible)
        days = view.history.times / MICROSECONDS_IN_DAY * self.by_time
        return days[last_posts[view.mention_authors]] - days[view.mention_posts]

    @cached_property
    def _summed_typicality(self) -> dict[str, sparse.csr_matrix]:
        """(author, user) matrices, by feature name. There are none without a text encoder."""
        if TEXT_EMBEDDING not in self.posts.dense:
            return {}
        sums = {}
        for half_life in (np.inf, self.constants.typical_half_life):
            cosines = typicality(self.view, self.posts.dense[TEXT_EMBEDDING], decay(self.ages_by_author, half_life))
            sums[f"typical {half_life}"] = self.view.sum_by_pair(cosines[self.view.mention_posts])
        return sums

    @cached_property
    def _group_sizes(self) -> np.ndarray:
        """For each mention, how many users its post mentions."""
        posts = self.view.mention_posts
        return np.bincount(posts)[posts]

    @cached_property
    def _step_chances(self) -> sparse.csr_matrix:
        """(user, user): the chance of a random step from one to the other, along mentions in either direction."""
        links = (self.view.mention_counts + self.view.mention_counts.T).sqrt()
        return (sparse.diags(1 / row_sums(links).clip(1)) @ links).tocsr()

    @cached_property
    def _mentions_with_picture(self) -> sparse.csr_matrix:
        return self.view.sum_by_pair(self.posts.has_picture[self.view.mention_posts].astype(float))

    @cached_property
    def _summed_lengths(self) -> sparse.csr_matrix:
        return self.view.sum_by_pair(self.posts.log_lengths[self.view.mention_posts])


def decay(ages: np.ndarray, half_life: float) -> np.ndarray:
    return 0.5 ** (ages / half_life)


def _log_count(counts: np.ndarray) -> np.ndarray:
    return np.log(COUNT_FLOOR + counts)
