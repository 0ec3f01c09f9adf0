"""Compares a query with the earlier posts that are related to each of its candidates.

A pair has four kinds of related posts:
  own       by the author, mentioning the candidate
  other     by anyone else, mentioning the candidate
  written   by the candidate
  together  mentioning the author, and either mentioning or written by the candidate

Shapes: R pairs, Q queries, U distinct related posts, P related posts of one pair and kind, C channels, K memory slots.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.camn.arrays import NO_POST, Groups
from models.camn.default.counts import Counts, decay
from models.camn.default.vectors import PostVectors

MEMORY_KINDS = ("own", "other", "written")  # the closest posts of these kinds fill the network's memory
SUMMARIES = ("best", "mean", "mass", "recent mass")  # of a pair's similarities with the posts of one kind


class Matches(NamedTuple):
    """The result of comparing some pairs' queries with their related posts."""

    summaries: np.ndarray  # (R, kinds * summaries * C)
    memory_posts: np.ndarray  # (R, K)
    memory_matches: np.ndarray  # (R, K, C + 1)


class PostMatcher:
    """Finds and compares the related posts in the view that `counts` was made from."""

    def __init__(self, counts: Counts, slots_per_kind: int) -> None:
        view = counts.view
        self.counts = counts
        self.view = view
        self.constants = counts.constants
        self.slots_per_kind = slots_per_kind
        self.kinds = (*MEMORY_KINDS, "together") if self.constants.extended else MEMORY_KINDS
        self.summaries = SUMMARIES if self.constants.extended else SUMMARIES[:-1]

        visible = np.flatnonzero(view.visible)
        shared = counts.shared_posts
        self.mentioning = Groups(view.mention_users, view.mention_posts)  # by user
        self.written = Groups(view.history.authors[visible], visible)  # by user
        self.own = Groups(view.pair_keys(view.mention_authors, view.mention_users), view.mention_posts)
        self.together = Groups(view.pair_keys(shared.mentioned, shared.others), shared.posts)

    def summary_names(self, channels: list[str]) -> list[str]:
        return [f"{kind} {summary} {name}" for kind in self.kinds for summary in self.summaries for name in channels]

    def post_counts(self, users: np.ndarray) -> np.ndarray:
        """About how many related posts each user has."""
        mentioning = np.minimum(self.mentioning.sizes(users), self.constants.mentions_kept)
        written = np.minimum(self.written.sizes(users), self.constants.written_kept)
        return mentioning + written

    def match(self, queries: PostVectors, rows: np.ndarray, authors: np.ndarray, users: np.ndarray) -> Matches:
        """Pair i is the query in row `rows[i]`, by `authors[i]`, with the candidate `users[i]`."""
        related = self._related_posts(authors, users)
        posts, column_of_post = self._distinct_posts(related)
        distinct_rows, query_of_pair = np.unique(rows, return_inverse=True)
        table = queries[distinct_rows].similarities(self.counts.posts[posts])
        table = np.pad(table, ((0, 0), (0, 0), (1, 0)))  # (C, Q, 1 + U); column 0 is for NO_POST
        row_starts = query_of_pair[:, None] * table.shape[2]
        flat_table = table.reshape(len(table), -1)

        summaries = []
        memory_posts = []
        memory_matches = []
        for kind in self.kinds:
            columns = column_of_post[related[kind]]  # (R, P)
            similarities = torch.from_numpy(flat_table.take(row_starts + columns, axis=1))  # (C, R, P)
            ages = self.counts.ages_by_author if kind == "own" else self.counts.ages
            recency = np.append(0, decay(ages[posts], self.constants.recent)).astype(np.float32)
            summary = _summarise(similarities, torch.from_numpy(recency[columns]))
            summaries.append(summary[:, : len(self.summaries)])
            if kind in MEMORY_KINDS:
                closest, matches = self._closest(similarities, related[kind])
                memory_posts.append(closest)
                memory_matches.append(matches)
        flat_summaries = torch.cat(summaries, dim=1).flatten(1).half().numpy()
        return Matches(flat_summaries, np.hstack(memory_posts), np.hstack(memory_matches))

    def _related_posts(self, authors: np.ndarray, users: np.ndarray) -> dict[str, np.ndarray]:
        """By kind, (R, P): each pair's latest related posts, with NO_POST in the empty places."""
        constants = self.constants
        pair_keys = self.view.pair_keys(authors, users)
        distinct_users, user_of_pair = np.unique(users, return_inverse=True)
        mentioning = _latest(self.mentioning, distinct_users, constants.mentions_kept)
        written = _latest(self.written, distinct_users, constants.written_kept)

        def not_by_author(posts_by_user: np.ndarray) -> np.ndarray:
            is_by_author = self.view.history.authors[posts_by_user][user_of_pair] == authors[:, None]
            return np.where(is_by_author, NO_POST, posts_by_user[user_of_pair])

        # Beyond the author's last `own_kept`, a post stays only if it is among the candidate's latest mentions.
        own = _latest(self.own, pair_keys, constants.mentions_kept)
        older_own = own[:, : -constants.own_kept]  # a view of `own`
        oldest_mention = mentioning[user_of_pair, :1]
        older_own[older_own < oldest_mention] = NO_POST

        related = {"own": own, "other": not_by_author(mentioning), "written": not_by_author(written)}
        if "together" in self.kinds:
            related["together"] = _latest(self.together, pair_keys, constants.own_kept)
        return related

    def _distinct_posts(self, related: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The U posts to compare, and for each post of the history its place among them, from 1. NO_POST has 0."""
        places = np.zeros(len(self.view.history) + 1, np.int64)  # NO_POST indexes the extra last one
        for posts in related.values():
            places[posts] = 1
        places[NO_POST] = 0
        distinct = np.flatnonzero(places)
        places[distinct] = np.arange(1, len(distinct) + 1)
        return distinct, places

    def _closest(self, similarities: Tensor, related: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One kind's memory slots: the posts most like the query, and for each its similarities and its age."""
        totals = similarities.sum(0).masked_fill_(torch.from_numpy(related == NO_POST), -np.inf)  # (R, P)
        places = totals.topk(min(self.slots_per_kind, related.shape[1])).indices
        posts = np.take_along_axis(related, places.numpy(), axis=1)
        closest = similarities.gather(2, places.expand(len(similarities), -1, -1))
        ages = torch.from_numpy(self.counts.ages[posts] * (posts != NO_POST)).float()
        matches = torch.cat([closest, ages[None]]).permute(1, 2, 0).half()

        empty_slots = (0, self.slots_per_kind - posts.shape[1])
        padded_posts = np.pad(posts, ((0, 0), empty_slots), constant_values=NO_POST)
        return padded_posts, np.pad(matches, ((0, 0), empty_slots, (0, 0)))


def _latest(groups: Groups, keys: np.ndarray, most: int) -> np.ndarray:
    """Each key's last posts, in an array that is no wider than the longest group needs."""
    width = groups.sizes(keys).max().clip(1, most)
    return groups.last(keys, int(width))


def _summarise(similarities: Tensor, recency: Tensor) -> Tensor:
    """(R, SUMMARIES, C), from similarities (C, R, P) and each post's weight (R, P). Both are 0 in an empty place."""
    best = similarities.amax(-1).clamp_min(0)
    post_counts = (recency > 0).sum(-1)
    mean = similarities.sum(-1) / (post_counts + 1)
    # The mass is the 3-norm, which grows with each close match and hardly with a distant one.
    cubes = similarities.pow(3)
    cube_sums = torch.stack([cubes.sum(-1), cubes.mul_(recency).sum(-1)])
    mass, recent_mass = cube_sums.clamp_min(0).pow(1 / 3)
    return torch.stack([best, mean, mass, recent_mass]).permute(2, 0, 1)
