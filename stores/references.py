"""Image references: any trailing part of a path, or a content hash."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from stores.errors import AmbiguousReference
from stores.files import StrPath
from stores.names import escape, full_path

COLUMNS = ["source", "path", "content_hash", "status", "reason"]
HASH = re.compile(r"[0-9a-f]{32}")
_SCANS = 16  # lookups that scan the catalog before it is worth indexing
_HASHES = 0  # stands for content hashes among the depths of trailing parts


class Match(NamedTuple):
    content_hash: str | None
    status: str
    reason: str | None
    path: str  # in full


def location(path: StrPath) -> str:
    """A folder or URL as the catalog's `source` spells it."""
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else escape(os.path.realpath(text))


def _tidy(reference: StrPath) -> str:
    text = os.fspath(reference)
    if not text.isprintable():  # may be a name from os.listdir, whose undecodable bytes are surrogates
        text = escape(text) if re.search("[\udc80-\udcff]", text) else text
    return text if "://" in text else os.path.normpath(text)


class Resolver:
    def __init__(self, catalog: pa.Table) -> None:
        self._table = catalog
        self._lookups = 0
        self._indexes: dict[int, dict[str, list[Match]]] = {}

    @cached_property
    def _names(self) -> pa.ChunkedArray:
        path = self._table["path"]
        rooted = pc.binary_join_element_wise("", path, "/")  # so that every path splits in two
        return pc.list_element(pc.split_pattern(rooted, "/", max_splits=1, reverse=True), 1)

    def _index(self, depth: int, references: list[str]) -> dict[str, list[Match]]:
        """Catalog rows by the last `depth` parts of their path: at least the rows that `references` could mean."""
        if depth in self._indexes:
            return self._indexes[depth]
        index: dict[str, list[Match]] = defaultdict(list)
        table = self._table
        if self._lookups <= _SCANS:
            names = pa.array({reference.rpartition("/")[2] for reference in references}, pa.string())
            table = table.filter(pc.is_in(table["content_hash"] if depth == _HASHES else self._names, names))
        for source, path, content, status, reason in zip(*(table[name].to_pylist() for name in COLUMNS), strict=True):
            full = full_path(source, path)
            key = content if depth == _HASHES else "/".join(full.split("/")[-depth:])
            index[key].append(Match(content, status, reason, full))
        if self._lookups > _SCANS:
            self._indexes[depth] = index
        return index

    def _find(self, references: list[str], depths: list[int]) -> list[list[Match]]:
        wanted = defaultdict(list)
        for reference, depth in zip(references, depths, strict=True):
            wanted[depth].append(reference)
        indexes = {depth: self._index(depth, group) for depth, group in wanted.items()}
        return [indexes[depth].get(reference, []) for reference, depth in zip(references, depths, strict=True)]

    def resolve(self, references: Sequence[StrPath], within: StrPath | None = None) -> list[Match | None]:
        self._lookups += 1
        texts = [_tidy(reference) for reference in references]
        found = self._find(texts, [text.count("/") + 1 for text in texts])
        if within is not None:
            prefix = location(within).removesuffix("/") + "/"
            found = [[match for match in matches if match.path.startswith(prefix)] for matches in found]

        # What no path ends with may be a content hash, or a full path that leads through a link.
        second: dict[int, tuple[str, int]] = {}
        for place, text in enumerate(texts):
            if not found[place] and HASH.fullmatch(text):
                second[place] = (text, _HASHES)
            elif not found[place] and within is None and text.startswith(("/", "../")):
                real = os.path.join(location(os.path.dirname(text)), os.path.basename(text))
                second[place] = (real, real.count("/") + 1)
        again = self._find([text for text, _ in second.values()], [depth for _, depth in second.values()])
        for place, matches in zip(second, again, strict=True):
            found[place] = matches
        return [_only(text, matches, place) for place, (text, matches) in enumerate(zip(texts, found, strict=True))]


def _only(reference: str, matches: list[Match], place: int) -> Match | None:
    if len(matches) <= 1:
        return matches[0] if matches else None
    # Nested sources can list one file twice. The later row is the newer.
    matches = list({match.path: match for match in matches}.values())
    if len({match.content_hash for match in matches}) > 1:
        listed = "".join(f"\n  {match.path}" for match in matches[:10])
        more = f"\n  and {len(matches) - 10:,} more" if len(matches) > 10 else ""
        raise AmbiguousReference(
            f"{reference!r} matches different images. Give more of its path, or its content hash:{listed}{more}", place
        )
    return max(matches, key=lambda match: match.status == "stored")
