"""Batches grouped by author, so that many pairs read the same few memories."""

from dataclasses import dataclass

import numpy as np

from models.camn.history import Candidates, Groups

SLOTS_PER_QUERY = 2  # of the batch size, at most: bounds the memory that long candidate lists take
GROUP = 16  # queries of one author in a slot, at most


@dataclass
class Slots:
    """One batch. A slot is an (author, candidate) with a group of the author's queries."""

    queries: np.ndarray  # (B,)
    slot_queries: np.ndarray  # (S, Q): places in `queries`
    users: np.ndarray  # (2, S): author and candidate
    pairs: np.ndarray  # (S, Q): places among the candidates; -1 where a group is short


def plan(
    authors: np.ndarray, candidates: Candidates, batch_size: int, rng: np.random.Generator | None = None
) -> list[list[np.ndarray]]:
    """Batches as lists of groups of queries. With `rng` they are shuffled, and each mixes several authors."""
    order = np.flatnonzero(np.diff(candidates.starts))
    limit = GROUP
    if rng:
        order, limit = rng.permutation(order), min(GROUP, max(1, batch_size // 4))
    groups = [group for _, own in Groups(authors[order], order) for group in np.array_split(own, -(-len(own) // limit))]
    if rng:
        groups = [groups[i] for i in rng.permutation(len(groups))]
    groups.sort(key=len)  # like sizes together, so that little is padded
    batches: list[list[np.ndarray]] = []
    queries = slots = np.inf
    for group in groups:
        listed = candidates.starts[group[0] + 1] - candidates.starts[group[0]]
        if queries + len(group) > batch_size or slots + listed > SLOTS_PER_QUERY * batch_size:
            batches.append([])
            queries = slots = 0
        batches[-1].append(group)
        queries, slots = queries + len(group), slots + listed
    return [batches[i] for i in rng.permutation(len(batches))] if rng else batches


def lay_out(groups: list[np.ndarray], authors: np.ndarray, candidates: Candidates) -> Slots:
    """An author's queries all have the same candidates, in the same order."""
    queries, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
    real = np.arange(sizes.max()) < sizes[:, None]  # (groups, Q)
    places = (np.cumsum(sizes) - sizes)[:, None] + np.arange(sizes.max()) * real
    first = queries[places[:, 0]]
    listed = candidates.starts[first + 1] - candidates.starts[first]
    group, rank = np.nonzero(np.arange(listed.max()) < listed[:, None])  # of each slot
    pairs = candidates.starts[queries[places[group]]] + rank[:, None]
    users = np.stack([authors[first[group]], candidates.users[pairs[:, 0]]])
    return Slots(queries, places[group], users, np.where(real[group], pairs, -1))
