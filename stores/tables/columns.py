"""Which of a file's columns is which of ours, and which of the others look like ours."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from stores.errors import InputError

_WHEN = "(date|time|datetime|timestamp|unixtime)"
_MADE = "(created|posted|published|asked|submitted|sent|indexed|create|inserted|added|taken|ask)"
# Other platforms' names for our columns, as `plain` spells them.
OTHER_NAMES = {
    "post_id": "id|idstr|(tweet|status|toot|comment|message)id|uri",
    "question_id": "id|(topic|thread|post)id",
    "text": "body|content|fulltext|selftext|message|raw|cooked|tweet|question",
    "created_at": (
        f"(post|tweet|toot|status|question|record|message|comment)?({_MADE}(at|on|ts|{_WHEN})?|(creation|pub|publish|publication"
        f"|unix|utc)?{_WHEN}|{_WHEN}{_MADE})(utc|gmt|ms|iso|unixtime)?|ts|epoch|originserverts"
    ),
    "image": "(image|img|picture|pic|photo|media)s?(path|file|name|filename|filepath|url)?s?",
    "mentions": "mention|(user|at)mentions?|mentioned|(mentions?|mentioned|tagged)(user|username|handle|screenname)s?",
    "title": "subject|headline|heading|(question|topic|thread|post)title",
    "author": "(author|asker|user|owner|owneruser|poster)(id|name|username|handle)?|(asked|posted)by|screenname|acct",
    "categories": "category|(category|tag)names?|tags?|taglist|topics",
    "answerers": "(answerer|responder|replier|answerauthor)(id|name)?s?|answeredby|experts?",
    "possessee": "possessees|possessed|possession|object",
    "start": "(start|char|character)?offset|start(char|index|pos|position)",
}


@lru_cache(maxsize=1 << 14)  # each row's short cells are tested for being a header, and many repeat
def plain(name: str) -> str:
    """One spelling for `Post ID`, `post_id` and `postId`."""
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass(frozen=True)
class Wanted:
    """The columns to read. A mapping gives the file's name for one of ours, or "" to read none for it."""

    names: Collection[str]
    given: Mapping[str, str] = field(default_factory=dict)
    remembered: Mapping[str, str] = field(default_factory=dict)  # a run's; a file may use our names instead
    home_server: str | None = None  # of the Mastodon posts that were read before

    @cached_property
    def mapping(self) -> dict[str, str]:
        return {**self.remembered, **self.given}

    def count(self, cells: Iterable[object]) -> int:
        """How many of the wanted columns these cells name."""
        return len(self._spellings.intersection(plain(cell) for cell in cells if isinstance(cell, str)))

    def locate(self, header: Sequence[object], source: str) -> dict[str, int]:
        """The position of each wanted column that the header has."""
        cells = ["" if cell is None else str(cell) for cell in header]
        found = {name: _matches(theirs, cells, prefer_exact=True) for name, theirs in self.mapping.items()}
        taken = {position for positions in found.values() for position in positions}
        for name in self.names:
            if not found.get(name) and name not in self.given and self.mapping.get(name) != "":
                found[name] = [i for i in _matches(name, cells, prefer_exact=False) if i not in taken]
        for name, positions in found.items():
            if len(positions) > 1:
                raise InputError(
                    f"{source} has two columns named {self.mapping.get(name, name)}. Rename or delete one."
                )
        return {name: positions[0] for name, positions in found.items() if positions}

    @cached_property
    def _spellings(self) -> frozenset[str]:
        return frozenset(filter(None, map(plain, [*self.names, *self.mapping.values()])))


def checked_mapping(kind: str, names: Collection[str], columns: Mapping[str, str | None] | None) -> dict[str, str]:
    """The user's `--column` pairs, under our own spelling of our names."""
    ours = {plain(name): name for name in names}
    mapping = {}
    for name, theirs in (columns or {}).items():
        if plain(name) not in ours:
            raise InputError(
                f"A {kind} table has no column {name!r}. Write --column OURS=THEIRS, with the file's name last "
                f"and one of these first: {', '.join(names)}."
            )
        mapping[ours[plain(name)]] = (theirs or "").strip()
    return mapping


def lookalike(name: str, others: Iterable[str]) -> str | None:
    """The first of a file's other columns that is plainly our column `name`."""
    pattern = OTHER_NAMES.get(name)
    return next((other for other in others if pattern and re.fullmatch(pattern, plain(other))), None)


def unused(header: Sequence[object], positions: Mapping[str, int]) -> list[str]:
    """The named columns of a header that were not located."""
    used = set(positions.values())
    return [str(cell) for i, cell in enumerate(header) if i not in used and cell is not None and str(cell).strip()]


def _matches(name: str, cells: list[str], prefer_exact: bool) -> list[int]:
    if name and prefer_exact and name in cells:
        return [i for i, cell in enumerate(cells) if cell == name]
    return [i for i, cell in enumerate(cells) if plain(cell) == plain(name) != ""]
