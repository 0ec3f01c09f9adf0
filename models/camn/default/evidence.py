"""Gathers what a view of the history says about each (query, candidate) pair. This is all that the network reads.

The features come from counts.py, names.py, term_odds.py and matches.py, and the memory from matches.py.
Shapes: R pairs, F features, C channels, K memory slots.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from models.camn.arrays import NO_POST, row_sums
from models.camn.candidates import Candidates
from models.camn.default.blocks import pair_blocks
from models.camn.default.constants import Constants
from models.camn.default.counts import Columns, Counts
from models.camn.default.matches import MEMORY_KINDS, PostMatcher
from models.camn.default.term_odds import TermOdds
from models.camn.default.vectors import WORDS, PostVectors
from models.camn.history import View
from models.training.loader import in_order

PAIRS_COUNTED_AT_ONCE = 10_000  # bounds the memory that the float64 columns take


@dataclass
class Evidence:
    """The features and the memory of some pairs. Each array has a row for each pair."""

    names: list[str]  # of the features
    features: np.ndarray  # (R, F) float16; for most, a higher value speaks for the candidate
    memory_posts: np.ndarray  # (R, K): the related posts of each kind that are most like the query, or NO_POST
    memory_matches: np.ndarray  # (R, K, C + 1) float16: each one's similarity in each channel, then its age

    def __getitem__(self, pairs: np.ndarray) -> "Evidence":
        return Evidence(self.names, self.features[pairs], self.memory_posts[pairs], self.memory_matches[pairs])

    @classmethod
    def join(cls, parts: list["Evidence"]) -> "Evidence":
        return cls(
            parts[0].names,
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.memory_posts for part in parts]),
            np.concatenate([part.memory_matches for part in parts]),
        )


class EvidenceBuilder:
    """Gathers evidence from one view, and keeps the view's counts and indexes for the next call."""

    def __init__(
        self,
        view: View,
        posts: PostVectors,
        name_shares: sparse.csr_matrix,
        by_time: bool,
        slots_per_kind: int,
        constants: Constants,
    ) -> None:
        """`posts` are the vectors of the whole history, and `name_shares` is from names.py."""
        self.view = view
        self.posts = posts
        self.name_shares = name_shares
        self.constants = constants
        self.counts = Counts(view, posts, by_time, constants)
        self.matcher = PostMatcher(self.counts, slots_per_kind)

    def build(self, queries: PostVectors, query_authors: np.ndarray, candidates: Candidates) -> Evidence:
        rows = candidates.queries
        authors = query_authors[rows]
        users = candidates.users
        evidence = self._empty_evidence(len(users))
        first_summary = len(self._column_names)

        for pairs in in_order(len(users), PAIRS_COUNTED_AT_ONCE):
            columns = self._columns(queries, rows[pairs], authors[pairs], users[pairs])
            stacked = np.stack(list(columns.values()), axis=1)
            evidence.features[pairs, :first_summary] = torch.from_numpy(stacked).half()  # faster than numpy's

        for pairs in pair_blocks(rows, authors, users, self.matcher.post_counts(users)):
            matches = self.matcher.match(queries, rows[pairs], authors[pairs], users[pairs])
            evidence.features[pairs, first_summary:] = matches.summaries
            evidence.memory_posts[pairs] = matches.memory_posts
            evidence.memory_matches[pairs] = matches.memory_matches
        return evidence

    def _empty_evidence(self, pair_count: int) -> Evidence:
        channels = self.posts.channels
        names = self._column_names + self.matcher.summary_names(channels)
        slots = len(MEMORY_KINDS) * self.matcher.slots_per_kind
        return Evidence(
            names,
            features=np.zeros((pair_count, len(names)), np.float16),
            memory_posts=np.full((pair_count, slots), NO_POST, np.int32),
            memory_matches=np.zeros((pair_count, slots, len(channels) + 1), np.float16),
        )

    def _columns(self, queries: PostVectors, rows: np.ndarray, authors: np.ndarray, users: np.ndarray) -> Columns:
        """All features but the matches. Pair i is the query in row `rows[i]`, by `authors[i]`, with `users[i]`."""
        terms = {channel: matrix[rows] for channel, matrix in queries.lexical.items()}
        columns = self._count_columns(authors, users)
        columns["name in text"] = row_sums(terms[WORDS].multiply(self.name_shares[users]))
        if not self.constants.extended:
            return columns
        columns |= self.counts.form_columns(queries, rows, authors, users)
        for (kind, channel), odds in self._term_odds.items():
            summed, highest = odds.log_odds(terms[channel], users)
            columns[f"{kind} odds {channel}"] = summed
            columns[f"{kind} best odds {channel}"] = highest
        return columns

    def _count_columns(self, authors: np.ndarray, users: np.ndarray) -> Columns:
        """The features that do not depend on the query, computed once for each distinct (author, user)."""
        _, first, inverse = np.unique(self.view.pair_keys(authors, users), return_index=True, return_inverse=True)
        columns = self.counts.basic_columns(authors[first], users[first])
        if self.constants.extended:
            columns |= self.counts.tie_columns(authors[first], users[first])
        return {name: values[inverse] for name, values in columns.items()}

    @cached_property
    def _column_names(self) -> list[str]:
        no_pairs = np.zeros(0, np.int64)
        return list(self._columns(self.posts, no_pairs, no_pairs, no_pairs))

    @cached_property
    def _term_odds(self) -> dict[tuple[str, str], TermOdds]:
        """By the kind of a user's posts, and by lexical channel."""
        posts_by_kind = {"mentioning": self.matcher.mentioning, "written": self.matcher.written}
        return {
            (kind, channel): TermOdds(terms, self.view.visible, user_posts, self.constants.smoothing)
            for kind, user_posts in posts_by_kind.items()
            for channel, terms in self.posts.lexical.items()
        }
