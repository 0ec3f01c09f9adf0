"""The posts that a ranker is asked about."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from models.camn.arrays import row_sums
from models.camn.candidates import Candidates, choose_candidates
from models.camn.config import CamnConfig
from models.camn.history import View, mentions_of
from stores.tables import Table


@dataclass
class Queries:
    """Posts to recommend users for, with the view of the history that they may see."""

    table: Table
    view: View
    config: CamnConfig

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def authors(self) -> np.ndarray:
        return self.view.history.numbers(self.table["author"])

    @cached_property
    def candidates(self) -> Candidates:
        return choose_candidates(self.view, self.authors, self.config)

    @cached_property
    def truth(self) -> np.ndarray:
        """For each (query, candidate) pair, whether the query mentions the candidate."""
        mentions = mentions_of(self.table)
        queries = np.repeat(np.arange(len(self)), [len(users) for users in mentions])
        mentioned = self.view.history.numbers([user for users in mentions for user in users])
        listed_pairs = self.view.pair_keys(self.candidates.queries, self.candidates.users)
        return np.isin(listed_pairs, self.view.pair_keys(queries, mentioned))

    @cached_property
    def cues(self) -> np.ndarray:
        """(queries, 2), for calibration: how often the author's mentions were repeats, and how few they were."""
        counts = self.view.mention_counts
        mentions = row_sums(counts)[self.authors]
        distinct_users = np.diff(counts.indptr)[self.authors]
        repeated_share = (mentions - distinct_users + 1) / (mentions + 2)
        return np.stack([np.log(2 * repeated_share), 1 / np.sqrt(1 + mentions)], axis=1)
