"""Chooses the posts in each user's memory."""

import numpy as np

from models.camn.arrays import NO_POST, Groups
from models.camn.history import History


def choose_memories(history: History, has_picture: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(users + 1, count) posts, padded with NO_POST.

    Section 4.2 draws a user's own posts at random. Here those with a picture are drawn first. The paper crawled
    every mentioned user. Here a user who wrote nothing gets posts that mention them, or the network could not
    tell any two such users apart.
    """
    shuffled = np.random.default_rng(seed).permutation(len(history))
    posts = shuffled[np.argsort(has_picture[shuffled], kind="stable")]  # the last are drawn first
    users = np.arange(len(history.users) + 1)
    written = Groups(history.authors[posts], posts).last(users, count)

    post_places = np.argsort(posts)
    mentions = np.argsort(post_places[history.mention_posts], kind="stable")
    mentioning = Groups(history.mention_users[mentions], history.mention_posts[mentions]).last(users, count)

    has_written = (written != NO_POST).any(axis=1, keepdims=True)
    return np.where(has_written, written, mentioning)
