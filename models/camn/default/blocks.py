"""Divides (query, candidate) pairs into blocks. All of a block's queries are compared with all its users' posts."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from models.camn.arrays import Groups

PAIRS_AT_ONCE = 256  # of one user
BLOCK_CELLS = 200_000  # queries times posts; below this a comparison is mostly Python's overhead


@dataclass
class Block:
    """The pairs that have been put in a block so far."""

    parts: list[np.ndarray] = field(default_factory=list)  # each has pairs of one user
    queries: set[int] = field(default_factory=set)
    pair_count: int = 0
    post_count: int = 0
    most_posts: int = 0  # of one user

    def has_room(self, pair_count: int, queries: set[int], post_count: int) -> bool:
        query_count = len(self.queries) + len(queries - self.queries)
        similarity_cells = query_count * (self.post_count + post_count)
        padded_cells = (self.pair_count + pair_count) * max(self.most_posts, post_count)
        return max(similarity_cells, padded_cells) <= BLOCK_CELLS

    def add(self, pairs: np.ndarray, queries: set[int], post_count: int) -> None:
        self.parts.append(pairs)
        self.queries |= queries
        self.pair_count += len(pairs)
        self.post_count += post_count
        self.most_posts = max(self.most_posts, post_count)


def pair_blocks(
    queries: np.ndarray, authors: np.ndarray, users: np.ndarray, post_counts: np.ndarray
) -> Iterator[np.ndarray]:
    """The numbers of each block's pairs. Each argument has a value for every pair; pairs with no posts are left out."""

    def sort_key(pairs: np.ndarray) -> tuple[int, int]:
        # Users with similar numbers of posts need little padding, and those of one author share their queries.
        size_class = int(post_counts[pairs[0]]).bit_length() // 2
        return size_class, authors[pairs[0]]

    pairs_by_user = [pairs for _, pairs in Groups(users, np.arange(len(users))) if post_counts[pairs[0]]]
    block = Block()
    for user_pairs in sorted(pairs_by_user, key=sort_key):
        post_count = int(post_counts[user_pairs[0]])
        for start in range(0, len(user_pairs), PAIRS_AT_ONCE):
            pairs = user_pairs[start : start + PAIRS_AT_ONCE]
            their_queries = set(queries[pairs].tolist())
            if block.parts and not block.has_room(len(pairs), their_queries, post_count):
                yield np.concatenate(block.parts)
                block = Block()
            block.add(pairs, their_queries, post_count)
    if block.parts:
        yield np.concatenate(block.parts)
