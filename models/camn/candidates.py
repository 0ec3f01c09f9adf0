"""Chooses the users that a post is ranked over."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from models.camn.arrays import starts_of
from models.camn.config import CamnConfig
from models.camn.history import View


@dataclass
class Candidates:
    """(query, user) pairs, grouped by query. Each query's list starts with the users its author mentions most."""

    starts: np.ndarray  # query i has the pairs from starts[i] to starts[i + 1]
    users: np.ndarray
    is_own: np.ndarray  # whether the author has mentioned this user

    @cached_property
    def lengths(self) -> np.ndarray:
        """The length of each query's list."""
        return np.diff(self.starts)

    @cached_property
    def queries(self) -> np.ndarray:
        """The query of each pair."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def places(self) -> np.ndarray:
        """The place of each pair in its query's list."""
        return np.arange(len(self.users)) - self.starts[self.queries]

    def pairs(self, query: int) -> slice:
        return slice(self.starts[query], self.starts[query + 1])

    def only(self, is_kept: np.ndarray) -> "Candidates":
        """The marked pairs. Queries that are left without any are dropped."""
        _, lengths = np.unique(self.queries[is_kept], return_counts=True)
        return Candidates(starts_of(lengths), self.users[is_kept], self.is_own[is_kept])


def choose_candidates(view: View, authors: np.ndarray, config: CamnConfig) -> Candidates:
    """For each author, the users whom they have mentioned, followed by popular users if that list is short."""
    users = {}
    is_own = {}
    for author in np.unique(authors).tolist():
        own = _mentioned_users(view, author, config.max_candidates)
        wanted = config.min_candidates if len(own) else config.new_author_candidates
        users[author] = _filled_up(view, author, own, wanted)
        is_own[author] = np.arange(len(users[author])) < len(own)
    lists = [users[author] for author in authors.tolist()]
    return Candidates(
        starts=starts_of([len(listed) for listed in lists]),
        users=np.concatenate(lists),
        is_own=np.concatenate([is_own[author] for author in authors.tolist()]),
    )


def _mentioned_users(view: View, author: int, limit: int) -> np.ndarray:
    """The author's most mentioned users first. Over the limit, those mentioned either often or lately are kept."""
    row = slice(*view.mention_counts.indptr[author : author + 2])
    users = view.mention_counts.indices[row]
    counts = view.mention_counts.data[row]
    last_mentions = view.last_mentions.data[row]

    by_count = np.lexsort((-last_mentions, -counts))
    count_ranks = np.arange(len(users))
    recency_ranks = np.argsort(np.argsort(-last_mentions[by_count], kind="stable"))
    best_ranks = np.minimum(count_ranks, recency_ranks)
    kept = np.sort(np.argsort(best_ranks, kind="stable")[:limit])
    return users[by_count[kept]]


def _filled_up(view: View, author: int, own: np.ndarray, wanted: int) -> np.ndarray:
    """The author's own list, with popular users added until it has `wanted`."""
    taken = {author, *own.tolist()}
    popular = [user for user in view.popular_users[: wanted + 1].tolist() if user not in taken]
    missing = max(0, wanted - len(own))
    return np.append(own, popular[:missing]).astype(np.int64)
