"""What a visible history says for each (query, candidate) pair: counts, recency, matches and memories.

Shapes: R pairs, Q queries, P remembered posts, C channels, K memory slots.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from models.camn.default.constants import Constants
from models.camn.default.vectors import Vectors
from models.camn.history import Candidates, Groups, View, at
from models.text.tfidf import product
from models.training.loader import in_order

PAIRS_AT_ONCE = 256
PAIRS_NAMED_AT_ONCE = 100_000
BLOCK_CELLS = 20_000  # pairs times posts; below this a comparison is mostly Python's overhead
KINDS = ("own", "other", "written")
SUMMARIES = ("best", "mean", "mass")


@dataclass
class Evidence:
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


class Witness:
    """Gathers evidence from one view. `posts` are the vectors of the whole history."""

    def __init__(self, view: View, posts: Vectors, by_time: bool, slots: int, constants: Constants) -> None:
        self.view, self.posts, self.slots = view, posts, slots
        self.constants = constants
        history, visible = view.history, np.flatnonzero(view.visible)
        # Measured from the end of what is visible, never from the query: a draft has no time yet.
        self.ages = (visible.max(initial=0) - np.arange(len(history))).clip(0) / len(history) * by_time
        self.mentioning = Groups(view.users, view.posts)
        self.own = Groups(view.authors * view.size + view.users, view.posts)
        self.written = Groups(history.authors[visible], visible)

    def evidence(
        self, queries: Vectors, authors: np.ndarray, candidates: Candidates, names: sparse.csr_matrix
    ) -> Evidence:
        """`names` marks, for each user, the words that are part of the user's name."""
        authors, users = authors[candidates.queries], candidates.users
        columns = self._counts(authors, users)
        channels, count = queries.channels, len(users)
        summaries = np.zeros((count, len(KINDS), len(SUMMARIES), len(channels)), np.float16)
        memories = np.full((count, len(KINDS), self.slots), -1, np.int32)
        matches = np.zeros((*memories.shape, len(channels) + 1), np.float16)
        scratch = np.zeros(max(x.shape[1] for x in self.posts.lexical.values()), np.int32)
        for pairs in self._blocks(users):
            asked = queries[candidates.queries[pairs]]
            recalled = self._recall(users[pairs], authors[pairs], asked, scratch)
            summaries[pairs], memories[pairs], matches[pairs] = recalled
        columns["name in text"] = np.zeros(count)
        for pairs in in_order(count, PAIRS_NAMED_AT_ONCE):
            shared = queries.lexical["words"][candidates.queries[pairs]].multiply(names[users[pairs]])
            columns["name in text"][pairs] = np.asarray(shared.sum(axis=1)).ravel()
        labels = [f"{kind} {summary} {channel}" for kind in KINDS for summary in SUMMARIES for channel in channels]
        features = [np.stack([*columns.values()], axis=1).astype(np.float16), summaries.reshape(count, len(labels))]
        slots = len(KINDS) * self.slots
        return Evidence(
            [*columns, *labels],
            np.hstack(features),
            memories.reshape(count, slots),
            matches.reshape(count, slots, len(channels) + 1),
        )

    def _counts(self, authors: np.ndarray, users: np.ndarray) -> dict[str, np.ndarray]:
        view = self.view
        columns: dict[str, np.ndarray] = {}
        for life in (np.inf, *self.constants.half_lives):
            weights = 0.5 ** (self.ages / life)
            tally = view.tally(weights[view.posts])
            sums = {
                "author mentions user": at(tally, authors, users),
                "user mentions author": at(tally, users, authors),
                "anyone mentions user": np.bincount(view.users, weights[view.posts], view.size)[users],
                "author mentions anyone": np.bincount(view.authors, weights[view.posts], view.size)[authors],
                "user posts": np.bincount(view.history.authors, weights * view.visible, view.size)[users],
            }
            columns |= {f"{name} {life}": np.log(0.1 + value) for name, value in sums.items()}
        latest = at(view.latest, authors, users).astype(np.int64)
        columns["last mention"] = -np.log(0.01 + np.where(latest > 0, self.ages[latest - 1], 1))
        columns["authors who mention user"] = np.log1p(np.bincount(view.counts.indices, minlength=view.size)[users])
        return columns

    def _blocks(self, users: np.ndarray) -> Iterator[np.ndarray]:
        """Pairs to compare together: part of one much-asked user's, or all those of several small users."""
        sizes = np.minimum(self.mentioning.sizes(np.arange(self.view.size)), self.constants.mentions_kept)
        sizes += np.minimum(self.written.sizes(np.arange(self.view.size)), self.constants.written_kept)
        block: list[np.ndarray] = []
        rows = posts = 0
        for user, pairs in Groups(users, np.arange(len(users))):
            for start in range(0, len(pairs) if sizes[user] else 0, PAIRS_AT_ONCE):
                part = pairs[start : start + PAIRS_AT_ONCE]
                if block and (rows + len(part)) * (posts + sizes[user]) > BLOCK_CELLS:
                    yield np.concatenate(block)
                    block, rows, posts = [], 0, 0
                block.append(part)
                rows, posts = rows + len(part), posts + sizes[user]
        if block:
            yield np.concatenate(block)

    def _recall(
        self, users: np.ndarray, authors: np.ndarray, queries: Vectors, scratch: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Compare each query with its user's memory. A memory is read once for all who ask about it."""
        total, distinct = len(self.ages), np.unique(users)

        def tagged(owners: np.ndarray, posts: np.ndarray) -> np.ndarray:
            return (owners[:, None] * total + posts)[posts >= 0]

        latest = tagged(distinct, self.mentioning.last(distinct, self.constants.mentions_kept))
        written = tagged(distinct, self.written.last(distinct, self.constants.written_kept))
        own = tagged(users, self.own.last(authors * self.view.size + users, self.constants.own_kept))
        older = np.setdiff1d(own, latest)
        owners, posts = np.divmod(np.concatenate([older, latest, written]), total)
        similar = self._similarities(queries, self.posts[posts], scratch)  # (C, Q, P)
        relevance = similar.sum(0)
        by_author = torch.from_numpy(self.view.history.authors[posts] == authors[:, None])
        of_user = torch.from_numpy(owners == users[:, None])
        split = len(older) + len(latest)
        spans = slice(0, split), slice(len(older), split), slice(split, None)
        summaries = torch.zeros(len(authors), len(KINDS), len(SUMMARIES), len(similar))
        places = torch.full((len(authors), len(KINDS), self.slots), -1)
        for kind, (span, allowed) in enumerate(zip(spans, (by_author, ~by_author, ~by_author), strict=True)):
            if not (allowed := (allowed & of_user)[:, span]).any():
                continue
            values = similar[..., span] * allowed
            mean = values.sum(-1) / (allowed.sum(-1) + 1)
            mass = values.pow(3).sum(-1).clamp_min(0).pow(1 / 3)  # grows with each close match
            summaries[:, kind] = torch.stack([values.amax(-1).clamp_min(0), mean, mass]).permute(2, 0, 1)
            best, where = relevance[:, span].masked_fill(~allowed, -np.inf).topk(min(self.slots, allowed.shape[1]))
            places[:, kind, : where.shape[1]] = torch.where(best.isfinite(), where + span.start, -1)
        found = places.numpy()
        closeness = similar.numpy()[:, np.arange(len(authors))[:, None, None], found]  # (C, Q, kinds, slots)
        matches = np.moveaxis(np.concatenate([closeness, self.ages[posts[found]][None]]) * (found >= 0), 0, -1)
        return summaries.numpy(), np.where(found >= 0, posts[found], -1), matches

    def _similarities(self, queries: Vectors, posts: Vectors, scratch: np.ndarray) -> torch.Tensor:
        lexical = [self._overlap(queries.lexical[name], x, scratch) for name, x in posts.lexical.items()]
        # torch converts float16 many times faster than numpy does.
        dense = [
            torch.from_numpy(queries.dense[name]).float() @ torch.from_numpy(x).float().T
            for name, x in posts.dense.items()
        ]
        return torch.stack([*map(torch.from_numpy, lexical), *dense])

    @staticmethod
    def _overlap(queries: sparse.csr_matrix, posts: sparse.csr_matrix, scratch: np.ndarray) -> np.ndarray:
        """queries @ posts.T over the queries' own terms, so that the cost does not grow with the vocabulary.

        `scratch` has a zero for every term, and is left so.
        """
        terms, columns = np.unique(queries.indices, return_inverse=True)
        table = np.zeros((1 + len(terms), queries.shape[0]), np.float32)  # row 0 stands for every other term
        table[1 + columns, np.repeat(np.arange(queries.shape[0]), np.diff(queries.indptr))] = queries.data
        scratch[terms] = np.arange(1, len(table))
        narrow = sparse.csr_matrix((posts.data, scratch[posts.indices], posts.indptr), (posts.shape[0], len(table)))
        scratch[terms] = 0
        return product(narrow, table).T
