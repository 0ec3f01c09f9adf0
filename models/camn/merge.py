"""Merges new and edited posts into a history, for `update`.

The old posts followed by the table's rows are called the combined posts.
"""

from dataclasses import dataclass

import numpy as np

from models.camn.arrays import NO_POST, find
from models.camn.history import History
from stores.tables import Table, pictures


@dataclass
class Merge:
    """A history that has taken in a table, and where each of its posts came from."""

    history: History
    sources: np.ndarray  # each post's place among the combined posts
    is_new: np.ndarray  # for each row of the table, whether it replaces no post


def merge_posts(old: History, table: Table, removed: frozenset[str]) -> Merge:
    """Put each row in its place in time. A row replaces the post with its id, and `removed` pictures are dropped."""
    added = History.of(table, old.users)
    same_id, is_edit = find(old.ids, np.argsort(old.ids), added.ids)

    # A row without a time keeps that of the post that it replaces, or else counts as the latest.
    added_times = np.where(is_edit, old.times[same_id], old.times.max())
    if table.times is not None:
        is_undated = [time is None for time in table["created_at"]]
        added_times = np.where(is_undated, added_times, table.times)
    times = np.append(old.times, added_times)

    rows = len(old) + np.arange(len(table))
    sources = np.append(np.arange(len(old)), rows[~is_edit])
    sources[same_id[is_edit]] = rows[is_edit]
    sources = sources[np.argsort(times[sources], kind="stable")]

    mention_posts, mention_users = _merged_mentions(old, added, sources)
    combined_pictures = old.pictures + added.pictures
    history = History(
        users=added.users,
        fingerprints=np.append(old.fingerprints, added.fingerprints)[sources],
        authors=np.append(old.authors, added.authors)[sources],
        mention_posts=mention_posts,
        mention_users=mention_users,
        ids=np.append(old.ids, added.ids)[sources],
        times=times[sources],
        pictures=[_unless_removed(combined_pictures[post], removed) for post in sources.tolist()],
    )
    return Merge(history, sources, is_new=~is_edit)


def _merged_mentions(old: History, added: History, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The post and the user of each mention, in the new order and without those of replaced posts."""
    new_numbers = np.full(len(old) + len(added), NO_POST)
    new_numbers[sources] = np.arange(len(sources))
    posts = new_numbers[np.append(old.mention_posts, len(old) + added.mention_posts)]
    users = np.append(old.mention_users, added.mention_users)
    order = np.argsort(posts, kind="stable")
    kept = order[posts[order] != NO_POST]
    return posts[kept], users[kept]


def _unless_removed(post_pictures: str | None, removed: frozenset[str]) -> str | None:
    """A post has one vector for all its pictures, so it loses them all if one is removed."""
    if post_pictures and removed.isdisjoint(pictures.split(post_pictures)):
        return post_pictures
    return None
