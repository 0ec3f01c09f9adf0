"""Who posted and mentioned whom, and the candidates that follow from any visible part of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xxhash
from scipy import sparse

from models.text.words import KnownUsers, strip_handles, words
from stores.tables import Table, cells, pictures

PARTS = 10  # a known post is ranked from a history that lacks its part


@dataclass
class History:
    """The posts that a model learned from, oldest first. Users and posts are numbers."""

    users: list[str]
    fingerprints: np.ndarray  # of each post's id and text, to know it when it comes back as a query
    authors: np.ndarray
    mention_posts: np.ndarray  # with mention_users, one entry for each mention, in post order
    mention_users: np.ndarray
    # What an update needs of each post. A run of format 1 has none of it.
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # hashed
    times: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    pictures: list[str | None] = field(default_factory=list)

    @classmethod
    def of(cls, table: Table, known: Sequence[str] = ()) -> "History":
        """The `known` users keep their numbers."""
        mentioned = mentions_of(table)
        # Deleted accounts are not one person, so each of their posts gets an author of its own.
        authors = [author or f"[deleted]{row}" for row, author in enumerate(table["author"], len(known))]
        users = [*known, *sorted({*authors, *(user for post in mentioned for user in post)}.difference(known))]
        numbers = {user: number for number, user in enumerate(users)}
        return cls(
            users,
            table.row_hashes(),
            np.array([numbers[author] for author in authors], dtype=np.int64),
            np.repeat(np.arange(len(table)), [len(post) for post in mentioned]),
            np.array([numbers[user] for post in mentioned for user in post], dtype=np.int64),
            np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in table.ids], np.uint64).view(np.int64),
            np.zeros(len(table), np.int64) if table.times is None else table.times,
            list(table.image_hashes),
        )

    def changed(self, table: Table, removed: frozenset[str]) -> "Change":
        """With these posts, each in its place in time or in that of the post with its id, and no removed picture."""
        added = History.of(table, self.users)
        by_id = np.argsort(self.ids)
        same = by_id[np.searchsorted(self.ids, added.ids, sorter=by_id) % len(self)]
        replaces = self.ids[same] == added.ids
        times = np.where(replaces, self.times[same], self.times.max())  # a new post with no time is the latest
        if table.times is not None:
            times = np.where([time is None for time in table["created_at"]], times, table.times)
        rows = len(self) + np.arange(len(table))
        sources = np.append(np.arange(len(self)), rows[~replaces])
        sources[same[replaces]] = rows[replaces]
        times = np.append(self.times, times)
        sources = sources[np.argsort(times[sources], kind="stable")]

        places = np.full(len(times), -1)
        places[sources] = np.arange(len(sources))
        posts = places[np.append(self.mention_posts, len(self) + added.mention_posts)]
        mentions = np.argsort(posts, kind="stable")[np.count_nonzero(posts < 0) :]
        # A post has one vector for all its pictures, so it loses them together.
        held = [
            own if own and removed.isdisjoint(pictures.split(own)) else None for own in self.pictures + added.pictures
        ]
        history = History(
            added.users,
            np.append(self.fingerprints, added.fingerprints)[sources],
            np.append(self.authors, added.authors)[sources],
            posts[mentions],
            np.append(self.mention_users, added.mention_users)[mentions],
            np.append(self.ids, added.ids)[sources],
            times[sources],
            [held[post] for post in sources.tolist()],
        )
        return Change(history, sources, ~replaces)

    def __len__(self) -> int:
        return len(self.authors)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        numbers = {user: number for number, user in enumerate(self.users)}
        # A format 1 run kept the u/ that the reader now takes off a Reddit name.
        return {cells.user(user) or user: numbers[user] for user in numbers if "u/" in user} | numbers

    def numbers(self, users: Sequence[str]) -> np.ndarray:
        """Everyone unknown gets one more number, which has no history."""
        return np.array([self._numbers.get(user, len(self.users)) for user in users], dtype=np.int64)

    def known(self, users: Iterable[str]) -> set[int]:
        """The numbers of those who have one."""
        return {self._numbers[user] for user in users if user in self._numbers}

    def texts(self, table: Table) -> list[str]:
        """Every variant reads posts through this, or the answer would be in them."""
        return [strip_handles(text, self._known_users) for text in table["text"]]

    def words(self, table: Table) -> list[list[str]]:
        return [words(text) for text in self.texts(table)]

    @cached_property
    def _known_users(self) -> KnownUsers:
        return KnownUsers(user for user in self.users if not user.startswith("[deleted]"))

    @cached_property
    def queries(self) -> np.ndarray:
        """The posts that mention someone."""
        return np.unique(self.mention_posts)

    @cached_property
    def everything(self) -> "View":
        return View(self, np.ones(len(self), dtype=bool))

    def training_views(self, by_time: bool, periods: int = PARTS) -> Iterator[tuple[np.ndarray, "View"]]:
        """The queries in parts, each with a view of the history that none of them is in.

        By time there are `periods` parts. Each sees only what came before it, as a deployed model does.
        """
        if not by_time:
            yield from self._without_parts(self.queries)
            return
        for part in filter(len, np.array_split(self.queries, periods)):
            yield part, View(self, np.arange(len(self)) < part[0])

    def views_for(self, table: Table) -> Iterator[tuple[np.ndarray, "View"]]:
        """The table's rows, each with all the history that it may see: a known post never sees itself."""
        order, wanted = self._by_fingerprint, table.row_hashes()
        posts = order[np.searchsorted(self.fingerprints, wanted, sorter=order) % len(order)]
        known = self.fingerprints[posts] == wanted
        if not known.all():
            yield np.flatnonzero(~known), self.everything
        for part, view in self._without_parts(posts[known]):
            yield np.flatnonzero(known & np.isin(posts, part)), view

    @cached_property
    def _by_fingerprint(self) -> np.ndarray:
        return np.argsort(self.fingerprints)

    def _without_parts(self, posts: np.ndarray) -> Iterator[tuple[np.ndarray, "View"]]:
        parts = self.fingerprints % PARTS  # not by position, which a sorted file ties to the label
        for part in np.unique(parts[posts]):
            yield posts[parts[posts] == part], View(self, parts != part)


@dataclass
class Change:
    """A history after an update."""

    history: History
    sources: np.ndarray  # where each of its posts is, among the old posts followed by the table's
    is_new: np.ndarray  # for each row of the table, whether it replaces no post


@dataclass
class Candidates:
    """(query, user) pairs, grouped by query; within one, the author's most mentioned come first."""

    starts: np.ndarray  # query i has the pairs from starts[i] to starts[i + 1]
    users: np.ndarray
    own: np.ndarray  # whether the author has mentioned this user

    @cached_property
    def queries(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def pairs(self, query: int) -> slice:
        return slice(self.starts[query], self.starts[query + 1])

    def only(self, kept: np.ndarray) -> "Candidates":
        """The marked pairs, of the queries that have any."""
        lengths = np.unique(self.queries[kept], return_counts=True)[1]
        return Candidates(np.append(0, np.cumsum(lengths)), self.users[kept], self.own[kept])


class View:
    """The visible posts of a history. Nothing that is counted here comes from any other."""

    def __init__(self, history: History, visible: np.ndarray) -> None:
        self.history = history
        self.visible = visible
        seen = visible[history.mention_posts]
        self.posts, self.users = history.mention_posts[seen], history.mention_users[seen]  # of each mention
        self.authors = history.authors[self.posts]
        self.size = len(history.users) + 1
        self.counts = self.tally(np.ones(len(self.posts)))
        # Each (author, user)'s last mention, as its post's number plus one.
        last = len(self.posts) - 1 - np.unique((self.authors * self.size + self.users)[::-1], return_index=True)[1]
        self.latest = sparse.csr_matrix(
            (self.posts[last] + 1, (self.authors[last], self.users[last])), shape=self.counts.shape
        )

    def tally(self, weights: np.ndarray) -> sparse.csr_matrix:
        """(author, user): the sum of the weights of the author's mentions of the user."""
        return sparse.csr_matrix((weights, (self.authors, self.users)), shape=(self.size, self.size))

    @cached_property
    def popular(self) -> np.ndarray:
        """The users whom the most authors mention, first."""
        reach, total = np.bincount(self.counts.indices), np.bincount(self.users)
        return np.lexsort((-total, -reach))[: np.count_nonzero(reach)]

    def candidates(self, authors: np.ndarray, least: int, most: int, for_new: int) -> Candidates:
        """Whom each author has mentioned, made up to `least` (`for_new` if there is no one) with popular users."""
        lists = {}
        for author in np.unique(authors).tolist():
            row = slice(*self.counts.indptr[author : author + 2])
            users, counts, latest = self.counts.indices[row], self.counts.data[row], self.latest.data[row]
            # Past the limit, keep those who are either mentioned often or were mentioned lately.
            order = np.lexsort((-latest, -counts))
            recency = np.argsort(np.argsort(-latest[order], kind="stable"))
            own = users[order[np.sort(np.argsort(np.minimum(np.arange(len(order)), recency), kind="stable")[:most])]]
            wanted = least if len(own) else for_new
            taken = {author, *own.tolist()}
            others = [user for user in self.popular[: wanted + 1].tolist() if user not in taken]
            filled = np.append(own, others[: max(0, wanted - len(own))]).astype(np.int64)
            lists[author] = filled, np.arange(len(filled)) < len(own)
        chosen = [lists[author] for author in authors.tolist()]
        return Candidates(
            np.cumsum([0] + [len(users) for users, _ in chosen]),
            np.concatenate([users for users, _ in chosen]),
            np.concatenate([own for _, own in chosen]),
        )


def mentions_of(table: Table) -> list[list[str]]:
    """Each post's mentioned users. Naming oneself, as in a thread, is no mention."""
    rows = zip(table["author"], table["mentions"], strict=True)
    return [[user for user in users if user != author] for author, users in rows]


def at(matrix: sparse.csr_matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The matrix's entry for each (row, column)."""
    return np.asarray(matrix[rows, columns]).ravel() if len(rows) else np.zeros(0)


class Groups:
    """Values by key, in the order given."""

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        order = np.argsort(keys, kind="stable")
        self.keys, self.values = keys[order], values[order]

    def sizes(self, keys: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.keys, keys, side="right") - np.searchsorted(self.keys, keys)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        keys, starts = np.unique(self.keys, return_index=True)
        return zip(keys.tolist(), np.split(self.values, starts[1:]), strict=False)

    def last(self, keys: np.ndarray, count: int) -> np.ndarray:
        """(keys, count): each key's last values, padded in front with -1."""
        starts, ends = np.searchsorted(self.keys, keys), np.searchsorted(self.keys, keys, side="right")
        places = ends[:, None] + np.arange(-count, 0)
        inside = places >= starts[:, None]
        found = np.full(places.shape, -1)
        found[inside] = self.values[places[inside]]
        return found
