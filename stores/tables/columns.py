"""Matches the column names in a file's header to pool5's own column names."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from stores.errors import InputError

ColumnMapping = Mapping[str, str | None]  # our name to the file's, or to nothing if the file has no such column

_TIME_WORD = "(date|time|datetime|timestamp|unixtime)"
_CREATED_WORD = "(created|posted|published|asked|submitted|sent|indexed|create|inserted|added|taken|ask)"
_CREATION_TIME = (
    "(post|tweet|toot|status|question|record|message|comment)?("
    f"{_CREATED_WORD}(at|on|ts|{_TIME_WORD})?"  # posted_at
    f"|(creation|pub|publish|publication|unix|utc)?{_TIME_WORD}"  # pub_date
    f"|{_TIME_WORD}{_CREATED_WORD}"  # date_added
    ")(utc|gmt|ms|iso|unixtime)?"
)
# Patterns for the names that other platforms give to our columns. They match names that have been normalised.
OTHER_NAMES = {
    "post_id": "id|idstr|(tweet|status|toot|comment|message)id|uri",
    "question_id": "id|(topic|thread|post)id",
    "text": "body|content|fulltext|selftext|message|raw|cooked|tweet|question",
    "created_at": f"{_CREATION_TIME}|ts|epoch|originserverts",
    "image": "(image|img|picture|pic|photo|media)s?(path|file|name|filename|filepath|url)?s?",
    "mentions": "mention|(user|at)mentions?|mentioned|(mentions?|mentioned|tagged)(user|username|handle|screenname)s?",
    "title": "subject|headline|heading|(question|topic|thread|post)title",
    "author": "(author|asker|user|owner|owneruser|poster)(id|name|username|handle)?|(asked|posted)by|screenname|acct",
    "categories": "category|(category|tag)names?|tags?|taglist|topics",
    "answerers": "(answerer|responder|replier|answerauthor)(id|name)?s?|answeredby|experts?",
    "possessee": "possessees|possessed|possession|object",
    "start": "(start|char|character)?offset|start(char|index|pos|position)",
}


@lru_cache(maxsize=1 << 14)  # the cells of data rows are tested for being a header, and many repeat
def normalised(name: str) -> str:
    """The name without case, spaces or punctuation, so that `Post ID`, `post_id` and `postId` are equal."""
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass(frozen=True)
class WantedColumns:
    """The columns to read from a file, and the names that the file has for them.

    Both mappings go from our name to the file's. An empty name means that no column is read.
    """

    names: Collection[str]
    given: Mapping[str, str] = field(default_factory=dict)  # by --column; the file must have these
    remembered: Mapping[str, str] = field(default_factory=dict)  # by a trained run; the file may use our names instead

    @cached_property
    def mapping(self) -> dict[str, str]:
        return {**self.remembered, **self.given}

    def is_dismissed(self, name: str) -> bool:
        """Whether the user chose to go without this column, with `--column NAME=`."""
        return self.mapping.get(name) == ""

    def count_named(self, cells: Iterable[object]) -> int:
        """How many of the wanted columns these cells name."""
        names = {normalised(cell) for cell in cells if isinstance(cell, str)}
        return len(names & self._normalised_names)

    def locate(self, header: Sequence[object], file_name: str) -> dict[str, int]:
        """The position of each wanted column that the header has."""
        cells = header_names(header)
        found = {ours: _exact_or_similar(theirs, cells) for ours, theirs in self.mapping.items()}
        mapped_positions = {position for positions in found.values() for position in positions}
        for name in self.names:
            if found.get(name) or name in self.given or self.is_dismissed(name):
                continue
            found[name] = [position for position in _similar(name, cells) if position not in mapped_positions]
        for name, positions in found.items():
            if len(positions) > 1:
                theirs = self.mapping.get(name, name)
                raise InputError(f"{file_name} has two columns named {theirs}. Rename or delete one.")
        return {name: positions[0] for name, positions in found.items() if positions}

    @cached_property
    def _normalised_names(self) -> set[str]:
        names = [*self.names, *self.mapping.values()]
        return {normalised(name) for name in names} - {""}


def checked_mapping(kind: str, names: Collection[str], columns: ColumnMapping | None) -> dict[str, str]:
    """The user's `--column` pairs, with our names spelled as in `names`."""
    our_spelling = {normalised(name): name for name in names}
    mapping = {}
    for name, theirs in (columns or {}).items():
        ours = our_spelling.get(normalised(name))
        if ours is None:
            raise InputError(
                f"A {kind} table has no column {name!r}. Write --column OURS=THEIRS, with the file's name last "
                f"and one of these first: {', '.join(names)}."
            )
        mapping[ours] = (theirs or "").strip()
    return mapping


def lookalike(name: str, others: Iterable[str]) -> str | None:
    """The first of `others` that is another platform's name for our column `name`."""
    if name not in OTHER_NAMES:
        return None
    for other in others:
        if re.fullmatch(OTHER_NAMES[name], normalised(other)):
            return other
    return None


def header_names(header: Sequence[object]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in header]


def ignored_columns(header: Sequence[object], positions: Mapping[str, int]) -> list[str]:
    """The names in a header that are not at any of the positions that are read."""
    used = set(positions.values())
    return [name for position, name in enumerate(header_names(header)) if position not in used and name.strip()]


def _exact_or_similar(name: str, cells: list[str]) -> list[int]:
    if name and name in cells:
        return [position for position, cell in enumerate(cells) if cell == name]
    return _similar(name, cells)


def _similar(name: str, cells: list[str]) -> list[int]:
    """The positions of the cells that equal the name once both are normalised."""
    name = normalised(name)
    if not name:
        return []
    return [position for position, cell in enumerate(cells) if normalised(cell) == name]
