"""Groups a batch's queries by author, so that many pairs read the same few memories.

A slot is one (author, candidate) with a group of the author's queries.
Shapes: B queries in a batch, G groups, S slots, Q queries in the largest group.
"""

import math
from dataclasses import dataclass

import numpy as np

from models.camn.arrays import Groups, starts_of
from models.camn.candidates import Candidates

SLOTS_PER_QUERY = 2  # of the batch size, at most: bounds the memory that long candidate lists take
LARGEST_GROUP = 16  # queries
GROUPS_IN_TRAINING_BATCH = 4  # at least, so that a step learns from several authors
NO_PAIR = -1

QueryGroups = list[np.ndarray]  # one batch: each array holds queries of one author


@dataclass
class Slots:
    """The layout of one batch."""

    queries: np.ndarray  # (B,)
    slot_queries: np.ndarray  # (S, Q): places in `queries`
    users: np.ndarray  # (2, S): author and candidate
    pairs: np.ndarray  # (S, Q): places among the candidates; NO_PAIR where a group is short


def plan(
    authors: np.ndarray, candidates: Candidates, batch_size: int, rng: np.random.Generator | None = None
) -> list[QueryGroups]:
    """Divide the queries that have candidates into batches. With `rng` they are shuffled, for training."""
    queries = np.flatnonzero(candidates.lengths)
    if rng is None:
        return _pack(_group_by_author(queries, authors, LARGEST_GROUP), candidates, batch_size)
    largest = min(LARGEST_GROUP, max(1, batch_size // GROUPS_IN_TRAINING_BATCH))
    groups = _group_by_author(rng.permutation(queries), authors, largest)
    batches = _pack([groups[i] for i in rng.permutation(len(groups))], candidates, batch_size)
    return [batches[i] for i in rng.permutation(len(batches))]


def lay_out(groups: QueryGroups, authors: np.ndarray, candidates: Candidates) -> Slots:
    """The slots of one batch. It relies on an author's queries all having the same candidates, in the same order."""
    queries = np.concatenate(groups)
    sizes = np.array([len(group) for group in groups])
    offsets = np.arange(sizes.max())
    is_real = offsets < sizes[:, None]  # (G, Q); a short group is padded with its first query
    places = starts_of(sizes)[:-1, None] + offsets * is_real  # (G, Q), in `queries`

    first_queries = queries[places[:, 0]]
    list_lengths = candidates.lengths[first_queries]
    slot_group, slot_place = np.nonzero(np.arange(list_lengths.max()) < list_lengths[:, None])
    slot_queries = places[slot_group]
    pairs = candidates.starts[queries[slot_queries]] + slot_place[:, None]
    users = np.stack([authors[first_queries[slot_group]], candidates.users[pairs[:, 0]]])
    return Slots(queries, slot_queries, users, np.where(is_real[slot_group], pairs, NO_PAIR))


def _group_by_author(queries: np.ndarray, authors: np.ndarray, largest: int) -> QueryGroups:
    groups = []
    for _, own in Groups(authors[queries], queries):
        groups += np.array_split(own, math.ceil(len(own) / largest))
    return groups


def _pack(groups: QueryGroups, candidates: Candidates, batch_size: int) -> list[QueryGroups]:
    """Fill batches with groups of like size, so that little is padded."""
    batches: list[QueryGroups] = []
    query_count = slot_count = 0
    for group in sorted(groups, key=len):
        group_slots = candidates.lengths[group[0]]
        fits = query_count + len(group) <= batch_size and slot_count + group_slots <= SLOTS_PER_QUERY * batch_size
        if not batches or not fits:
            batches.append([])
            query_count = slot_count = 0
        batches[-1].append(group)
        query_count += len(group)
        slot_count += group_slots
    return batches
