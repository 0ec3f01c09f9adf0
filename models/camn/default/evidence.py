"""What a visible history says for each (query, candidate) pair: counts, recency, matches and memories.

Shapes: R pairs, Q queries, U remembered posts, P posts in one pair's memory, C channels, K memory slots.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from models.camn.default.constants import Constants
from models.camn.default.counts import Counts
from models.camn.default.vectors import Vectors
from models.camn.default.wording import Wording
from models.camn.history import Candidates, Groups, View
from models.training.loader import in_order

PAIRS_AT_ONCE = 256  # of one user
PAIRS_COUNTED_AT_ONCE = 10_000
BLOCK_CELLS = 200_000  # queries times posts; below this a comparison is mostly Python's overhead
# The posts that a pair remembers. The first three kinds fill the network's memory slots.
KINDS = ("own", "other", "written", "together")
SLOT_KINDS = 3
SUMMARIES = ("best", "mean", "mass", "recent mass")


@dataclass
class Evidence:
    """A row for each pair."""

    names: list[str]
    features: np.ndarray  # (R, names) float16; more of each speaks for the candidate, by and large
    memories: np.ndarray  # (R, K): the posts of each kind that are most like the query; -1 for none
    matches: np.ndarray  # (R, K, C + 1) float16: how like it each is, then its age

    def __getitem__(self, pairs: np.ndarray) -> "Evidence":
        return Evidence(self.names, self.features[pairs], self.memories[pairs], self.matches[pairs])

    @staticmethod
    def join(parts: list["Evidence"]) -> "Evidence":
        fields = ("features", "memories", "matches")
        return Evidence(parts[0].names, *(np.concatenate([getattr(p, name) for p in parts]) for name in fields))


class EvidenceBuilder:
    """Gathers evidence from one view. `posts` are the vectors of the whole history."""

    def __init__(self, view: View, posts: Vectors, by_time: bool, slots: int, constants: Constants) -> None:
        self.view, self.posts, self.slots = view, posts, slots
        self.constants = constants
        self.kinds = KINDS if constants.extended else KINDS[:-1]
        self.summaries = SUMMARIES if constants.extended else SUMMARIES[:-1]
        self.counts = Counts(view, posts, by_time, constants)
        visible = np.flatnonzero(view.visible)
        self.mentioning = Groups(view.users, view.posts)
        self.own = Groups(view.authors * view.size + view.users, view.posts)
        self.written = Groups(view.history.authors[visible], visible)
        first, second, shared = self.counts.together
        self.together = Groups(first * view.size + second, shared)

    def evidence(
        self, queries: Vectors, authors: np.ndarray, candidates: Candidates, names: sparse.csr_matrix
    ) -> Evidence:
        """`names` marks, for each user, the words that are part of the user's name."""
        rows, users = candidates.queries, candidates.users
        authors = authors[rows]
        channels, count, slots = queries.channels, len(users), SLOT_KINDS * self.slots
        matched = [f"{kind} {summary} {name}" for kind in self.kinds for summary in self.summaries for name in channels]
        counted = [*self._columns(queries, rows[:0], authors[:0], users[:0], names)]
        features = np.zeros((count, len(counted) + len(matched)), np.float16)
        for pairs in in_order(count, PAIRS_COUNTED_AT_ONCE):
            columns = self._columns(queries, rows[pairs], authors[pairs], users[pairs], names)
            features[pairs, : len(counted)] = torch.from_numpy(np.stack([*columns.values()], axis=1)).half()
        memories = np.full((count, slots), -1, np.int32)
        matches = np.zeros((count, slots, len(channels) + 1), np.float16)
        for pairs in self._blocks(rows, authors, users):
            recalled = self._recall(queries, rows[pairs], authors[pairs], users[pairs])
            features[pairs, len(counted) :], memories[pairs], matches[pairs] = recalled
        return Evidence([*counted, *matched], features, memories, matches)

    def _columns(
        self, queries: Vectors, rows: np.ndarray, authors: np.ndarray, users: np.ndarray, names: sparse.csr_matrix
    ) -> dict[str, np.ndarray]:
        """The features that compare no posts."""
        distinct, back = np.unique(authors * self.view.size + users, return_inverse=True)
        each = np.divmod(distinct, self.view.size)
        columns = self.counts.columns(*each) | (self.counts.ties(*each) if self.constants.extended else {})
        columns = {name: values[back] for name, values in columns.items()}
        terms = {name: x[rows] for name, x in queries.lexical.items()}
        columns["name in text"] = np.asarray(terms["words"].multiply(names[users]).sum(axis=1)).ravel()
        if self.constants.extended:
            columns |= self.counts.habits(queries, rows, authors, users)
            for (kind, name), wording in self._wordings.items():
                columns[f"{kind} odds {name}"], columns[f"{kind} best odds {name}"] = wording.log_odds(
                    terms[name], users
                )
        return columns

    @cached_property
    def _wordings(self) -> dict[tuple[str, str], Wording]:
        return {
            (kind, name): Wording(terms, self.view.visible, groups.keys, groups.values, self.constants.smoothing)
            for kind, groups in (("mentioning", self.mentioning), ("written", self.written))
            for name, terms in self.posts.lexical.items()
        }

    def _blocks(self, rows: np.ndarray, authors: np.ndarray, users: np.ndarray) -> Iterator[np.ndarray]:
        """Pairs to compare together: part of one much-asked user's, or those of users who share their queries."""
        sizes = np.minimum(self.mentioning.sizes(users), self.constants.mentions_kept)
        sizes += np.minimum(self.written.sizes(users), self.constants.written_kept)
        by_user = [pairs for _, pairs in Groups(users, np.arange(len(users))) if sizes[pairs[0]]]
        # Memories of like size together, so that little is padded, and then by who asks.
        by_user.sort(key=lambda pairs: (int(sizes[pairs[0]]).bit_length() // 2, authors[pairs[0]]))
        block: list[np.ndarray] = []
        asking: set[int] = set()
        count = posts = longest = 0
        for pairs in by_user:
            size = int(sizes[pairs[0]])
            for start in range(0, len(pairs), PAIRS_AT_ONCE):
                part = pairs[start : start + PAIRS_AT_ONCE]
                own = set(rows[part].tolist())
                compared = (len(asking) + len(own - asking)) * (posts + size)
                padded = (count + len(part)) * max(longest, size)
                if block and max(compared, padded) > BLOCK_CELLS:
                    yield np.concatenate(block)
                    block, asking = [], set()
                    count = posts = longest = 0
                block.append(part)
                asking |= own
                count, posts, longest = count + len(part), posts + size, max(longest, size)
        if block:
            yield np.concatenate(block)

    def _remembered(self, authors: np.ndarray, users: np.ndarray) -> list[np.ndarray]:
        """For each kind, (R, P): the posts in each pair's memory, with -1 for none."""
        constants, keys = self.constants, authors * self.view.size + users
        distinct, back = np.unique(users, return_inverse=True)
        latest = _last(self.mentioning, distinct, constants.mentions_kept)
        own = _last(self.own, keys, constants.mentions_kept)
        older = own[:, : -constants.own_kept]
        older[older < latest[back, :1]] = -1
        by_others = [
            np.where(self.view.history.authors[posts][back] == authors[:, None], -1, posts[back])
            for posts in (latest, _last(self.written, distinct, constants.written_kept))
        ]
        return [own, *by_others, _last(self.together, keys, constants.own_kept)][: len(self.kinds)]

    def _recall(
        self, queries: Vectors, rows: np.ndarray, authors: np.ndarray, users: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Compare each pair's query with its memory. A post is read once for all who ask about it."""
        remembered = self._remembered(authors, users)
        column = np.zeros(len(self.view.history) + 1, np.int64)  # the last is that of -1, and stays 0
        for memory in remembered:
            column[memory] = 1
        column[-1] = 0
        posts = np.flatnonzero(column)
        column[posts] = np.arange(1, len(posts) + 1)
        asking, rows = np.unique(rows, return_inverse=True)
        similar = np.pad(queries[asking].similarities(self.posts[posts]), ((0, 0), (0, 0), (1, 0)))  # (C, Q, 1 + U)
        summaries, matches = [], []
        memories: list[np.ndarray] = []
        for kind, memory in zip(self.kinds, remembered, strict=True):
            columns = column[memory]
            cells = columns + (rows * similar.shape[2])[:, None]
            values = torch.from_numpy(similar.reshape(len(similar), -1).take(cells, axis=1))  # (C, R, P)
            ages = self.counts.author_ages if kind == "own" else self.counts.ages
            recency = np.append(0, 0.5 ** (ages[posts] / self.constants.recent)).astype(np.float32)
            summaries.append(_summarise(values, torch.from_numpy(recency[columns]))[:, : len(self.summaries)])
            if len(memories) < SLOT_KINDS:
                best, closeness = self._closest(values, memory)
                memories.append(best)
                matches.append(closeness)
        return torch.cat(summaries, dim=1).flatten(1).half().numpy(), np.hstack(memories), np.hstack(matches)

    def _closest(self, values: torch.Tensor, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One kind's part of `Evidence.memories` and `Evidence.matches`."""
        relevance = values.sum(0).masked_fill_(torch.from_numpy(memory < 0), -np.inf)
        places = relevance.topk(min(self.slots, memory.shape[1])).indices
        posts = np.take_along_axis(memory, places.numpy(), axis=1)
        ages = torch.from_numpy(self.counts.ages[posts] * (posts >= 0)).float()
        matches = torch.cat([values.gather(2, places.expand(len(values), -1, -1)), ages[None]]).permute(1, 2, 0)
        empty = (0, self.slots - posts.shape[1])
        return np.pad(posts, ((0, 0), empty), constant_values=-1), np.pad(matches.half(), ((0, 0), empty, (0, 0)))


def _last(groups: Groups, keys: np.ndarray, most: int) -> np.ndarray:
    """`Groups.last`, no wider than it need be."""
    return groups.last(keys, int(groups.sizes(keys).max().clip(1, most)))


def _summarise(values: torch.Tensor, recency: torch.Tensor) -> torch.Tensor:
    """(R, summaries, C), from matches (C, R, P) and each post's weight (R, P). Both are 0 where there is no post."""
    mean = values.sum(-1) / ((recency > 0).sum(-1) + 1)
    cubes = values.pow(3)  # their sum grows with each close match
    masses = torch.stack([cubes.sum(-1), cubes.mul_(recency).sum(-1)]).clamp_min(0).pow(1 / 3)
    return torch.stack([values.amax(-1).clamp_min(0), mean, *masses]).permute(2, 0, 1)
