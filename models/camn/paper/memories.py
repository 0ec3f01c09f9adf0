"""Which posts each user is remembered by."""

import numpy as np

from models.camn.history import Groups, History


def choose_memories(history: History, pictured: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(users + 1, count) posts, padded with -1. Section 4.2 draws a user's own at random; pictures go first here.

    The paper crawled every mentioned user. One who wrote nothing is remembered by posts that mention them,
    or the network could not tell any two such users apart.
    """
    order = np.random.default_rng(seed).permutation(len(history))
    order = order[np.argsort(pictured[order], kind="stable")]
    users = np.arange(len(history.users) + 1)
    written = Groups(history.authors[order], order).last(users, count)
    places = np.argsort(order)
    mentions = np.argsort(places[history.mention_posts], kind="stable")
    mentioning = Groups(history.mention_users[mentions], history.mention_posts[mentions]).last(users, count)
    return np.where((written >= 0).any(axis=1, keepdims=True), written, mentioning)
