"""A model's history: who wrote each post and whom it mentions. A view of the history hides some of its posts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xxhash
from scipy import sparse

from models.camn.arrays import find
from models.text.words import KnownUsers, strip_handles, words
from stores.tables import Table, cells

FOLDS = 10  # a post that the history holds is ranked from a view without its fold
DELETED = "[deleted]"  # starts the name of an author whose account was deleted


def mentions_of(table: Table) -> list[list[str]]:
    """Each post's mentioned users. Naming oneself, as in a thread, is no mention."""
    rows = zip(table["author"], table["mentions"], strict=True)
    return [[user for user in users if user != author] for author, users in rows]


@dataclass
class History:
    """The posts that a model learned from, oldest first. Users and posts are known by their numbers."""

    users: list[str]
    fingerprints: np.ndarray  # a hash of each post's id and text, to recognise the post if it is queried
    authors: np.ndarray
    mention_posts: np.ndarray  # with mention_users, one entry for each mention, in post order
    mention_users: np.ndarray
    # What an update needs of each post. A run of format 1 has none of it.
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # hashed
    times: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    pictures: list[str | None] = field(default_factory=list)

    @classmethod
    def of(cls, table: Table, known_users: Sequence[str] = ()) -> "History":
        """The history of a table's posts. The `known_users` keep their numbers."""
        ids = [xxhash.xxh3_64_intdigest(post_id.encode()) for post_id in table.ids]
        # Deleted accounts are not one person, so each of their posts gets an author of its own.
        authors = [author or f"{DELETED}{post_id}" for author, post_id in zip(table["author"], ids, strict=True)]
        mentions = mentions_of(table)
        mentioned = [user for users in mentions for user in users]
        new_users = {*authors, *mentioned}.difference(known_users)
        users = [*known_users, *sorted(new_users)]
        numbers = {user: number for number, user in enumerate(users)}
        return cls(
            users=users,
            fingerprints=table.row_hashes(),
            authors=np.array([numbers[author] for author in authors], np.int64),
            mention_posts=np.repeat(np.arange(len(table)), [len(users) for users in mentions]),
            mention_users=np.array([numbers[user] for user in mentioned], np.int64),
            ids=np.array(ids, np.uint64).view(np.int64),
            times=np.zeros(len(table), np.int64) if table.times is None else table.times,
            pictures=list(table.image_hashes),
        )

    def __len__(self) -> int:
        return len(self.authors)

    def numbers(self, users: Sequence[str]) -> np.ndarray:
        """Each user's number. All unknown users share one more number, which has no posts or mentions."""
        unknown = len(self.users)
        return np.array([self._numbers.get(user, unknown) for user in users], np.int64)

    def known_numbers(self, users: Iterable[str]) -> set[int]:
        """The numbers of those users whom the history knows."""
        return {self._numbers[user] for user in users if user in self._numbers}

    def texts(self, table: Table) -> list[str]:
        """The table's texts without handles. Every variant reads posts through this, as a handle is the answer."""
        return [strip_handles(text, self._known_users) for text in table["text"]]

    def words(self, table: Table) -> list[list[str]]:
        return [words(text) for text in self.texts(table)]

    @cached_property
    def labelled_posts(self) -> np.ndarray:
        """The posts that mention someone."""
        return np.unique(self.mention_posts)

    @cached_property
    def full_view(self) -> "View":
        return View(self, np.ones(len(self), bool))

    def training_views(self, by_time: bool, parts: int = FOLDS) -> Iterator[tuple[np.ndarray, "View"]]:
        """The labelled posts in groups, each with a view that hides the group.

        By time, there are `parts` groups, and each sees only the earlier posts, as a deployed model does.
        """
        if not by_time:
            yield from self._views_without_folds(self.labelled_posts)
            return
        for posts in np.array_split(self.labelled_posts, parts):
            if len(posts):
                is_earlier = np.arange(len(self)) < posts[0]
                yield posts, View(self, is_earlier)

    def views_for(self, table: Table) -> Iterator[tuple[np.ndarray, "View"]]:
        """The table's rows in groups, each with the view to rank it from. A post in the history never sees itself."""
        posts, is_known = find(self.fingerprints, self._fingerprint_order, table.row_hashes())
        if not is_known.all():
            yield np.flatnonzero(~is_known), self.full_view
        for hidden, view in self._views_without_folds(posts[is_known]):
            yield np.flatnonzero(is_known & np.isin(posts, hidden)), view

    def _views_without_folds(self, posts: np.ndarray) -> Iterator[tuple[np.ndarray, "View"]]:
        """These posts by fold, each with a view of the other folds."""
        folds = self.fingerprints % FOLDS  # not by position, which a sorted file ties to the label
        for fold in np.unique(folds[posts]):
            yield posts[folds[posts] == fold], View(self, folds != fold)

    @cached_property
    def _fingerprint_order(self) -> np.ndarray:
        return np.argsort(self.fingerprints)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        numbers = {user: number for number, user in enumerate(self.users)}
        # A format 1 run kept the u/ that the reader now takes off a Reddit name.
        without_prefix = {cells.user(user) or user: number for user, number in numbers.items() if "u/" in user}
        return without_prefix | numbers

    @cached_property
    def _known_users(self) -> KnownUsers:
        return KnownUsers(user for user in self.users if not user.startswith(DELETED))


class View:
    """The visible posts of a history, with counts of their mentions. Hidden posts count for nothing."""

    def __init__(self, history: History, visible: np.ndarray) -> None:
        self.history = history
        self.visible = visible  # a mark for each post
        self.user_count = len(history.users) + 1  # with the number that unknown users share
        is_visible = visible[history.mention_posts]
        self.mention_posts = history.mention_posts[is_visible]
        self.mention_users = history.mention_users[is_visible]
        self.mention_authors = history.authors[self.mention_posts]
        self.mention_counts = self.sum_by_pair(np.ones(len(self.mention_posts)))
        self.last_mentions = self._last_mentions()

    def pair_keys(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """One number for each pair, where `second` is a user."""
        return first * self.user_count + second

    def sum_by_pair(self, weights: np.ndarray) -> sparse.csr_matrix:
        """(author, user): the sum of the weights of the author's mentions of the user."""
        shape = self.user_count, self.user_count
        return sparse.csr_matrix((weights, (self.mention_authors, self.mention_users)), shape)

    @cached_property
    def mentioner_counts(self) -> np.ndarray:
        """For each user, how many authors mention them."""
        return np.bincount(self.mention_counts.indices, minlength=self.user_count)

    @cached_property
    def popular_users(self) -> np.ndarray:
        """The mentioned users, starting with those whom the most authors mention."""
        mentions = np.bincount(self.mention_users, minlength=self.user_count)
        order = np.lexsort((-mentions, -self.mentioner_counts))
        return order[: np.count_nonzero(mentions)]

    def _last_mentions(self) -> sparse.csr_matrix:
        """(author, user): the number of the author's last post that mentions the user, plus one."""
        keys = self.pair_keys(self.mention_authors, self.mention_users)
        _, from_end = np.unique(keys[::-1], return_index=True)
        last = len(keys) - 1 - from_end
        pairs = self.mention_authors[last], self.mention_users[last]
        return sparse.csr_matrix((self.mention_posts[last] + 1, pairs), self.mention_counts.shape)
