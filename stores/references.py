"""Image references: any trailing part of a path, or a content hash."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores.errors import AmbiguousReference
from stores.files import StrPath
from stores.names import escape, full_path, listed

COLUMNS = ["source", "path", "content_hash", "status", "reason", "earlier"]
HASH = re.compile(r"[0-9a-f]{32}")
_HASHES = 0  # stands for content hashes among the depths of trailing parts


class Match(NamedTuple):
    content_hash: str | None
    status: str
    reason: str | None
    path: str  # in full; the hash itself for a content that no file holds any more
    source: str | None = None
    earlier: str | None = None


def location(path: StrPath) -> str:
    """A folder or URL as the catalog's `source` spells it."""
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else escape(os.path.realpath(text))


def tidy(reference: StrPath) -> str:
    """A reference as the catalog would spell it."""
    text = os.fspath(reference)
    if not text.isprintable():  # may be a name from os.listdir, whose undecodable bytes are surrogates
        text = escape(text) if re.search("[\udc80-\udcff]", text) else text
    return text if "://" in text else os.path.normpath(text)


def ending_with(references: Iterable[str], paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each reference with each of the full paths that it names. For the few paths that are not in the catalog."""
    wanted = set(references)
    for path in paths:
        parts = path.split("/")
        tails = {"/".join(parts[start:]) for start in range(len(parts))}
        yield from ((reference, path) for reference in tails & wanted)


class _Column:
    """Finds the rows of a text column that hold some values: by a scan the first time, by an index after that."""

    def __init__(self, values: pa.ChunkedArray) -> None:
        self._values, self._scanned = values, False

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        texts = (self._values[at : at + 65_536].to_pylist() for at in range(0, len(self._values), 65_536))
        hashes = np.fromiter(map(hash, chain.from_iterable(texts)), np.int64, len(self._values))
        order = np.argsort(hashes)
        return hashes[order], order

    def rows(self, wanted: set[str]) -> np.ndarray:
        """In order. There may be a few more than were asked for."""
        if not self._scanned:
            self._scanned = True
            return np.flatnonzero(pc.is_in(self._values, pa.array(wanted, self._values.type)).to_numpy())
        hashes, order = self._index
        probes = np.fromiter(map(hash, wanted), np.int64)
        spans = zip(np.searchsorted(hashes, probes), np.searchsorted(hashes, probes, "right"), strict=True)
        return np.sort(np.concatenate([order[start:end] for start, end in spans]))


class Resolver:
    def __init__(self, catalog: pa.Table) -> None:
        self._batches = catalog.select(COLUMNS).to_batches()
        self._starts = np.cumsum([0] + [len(batch) for batch in self._batches])
        rooted = pc.binary_join_element_wise("", catalog["path"], "/")  # so that every path splits in two
        self._names = _Column(pc.list_element(pc.split_pattern(rooted, "/", max_splits=1, reverse=True), 1))
        self._hashes = _Column(catalog["content_hash"])
        self._sources = catalog["source"]

    def _matches(self, rows: np.ndarray) -> Iterator[Match]:
        cuts = np.searchsorted(rows, self._starts)
        for number in np.flatnonzero(np.diff(cuts)):  # batch by batch, as Table.take first joins them all
            some = self._batches[number].take(rows[cuts[number] : cuts[number + 1]] - self._starts[number])
            for source, path, content, status, reason, earlier in zip(
                *(column.to_pylist() for column in some.columns), strict=True
            ):
                yield Match(content, status, reason, full_path(source, path), source, earlier)

    def _find(self, references: list[str], depths: list[int]) -> list[list[Match]]:
        """The rows whose path's last `depth` parts are the reference."""
        index: dict[str, list[Match]] = {reference: [] for reference in references}
        path_depths = set(depths) - {_HASHES}
        if names := {text.rpartition("/")[2] for text, depth in zip(references, depths, strict=True) if depth}:
            for match in self._matches(self._names.rows(names)):
                parts = match.path.split("/")
                for key in {"/".join(parts[-depth:]) for depth in path_depths}:
                    index.get(key, []).append(match)
        if hashes := {text for text, depth in zip(references, depths, strict=True) if depth == _HASHES}:
            for match in self._matches(self._hashes.rows(hashes)):
                index.get(match.content_hash or "", []).append(match)
        return [index[reference] for reference in references]

    def matches(
        self, references: Sequence[StrPath], within: StrPath | None, unlisted: Callable[[list[str]], dict[str, Match]]
    ) -> list[list[Match]]:
        """Every row that each reference names, the one that counts first. `unlisted` finds hashes that no row has."""
        texts = [tidy(reference) for reference in references]
        hashes = list(filter(HASH.fullmatch, texts))
        found = dict(zip(hashes, self._find(hashes, [_HASHES] * len(hashes)), strict=True))
        if others := [text for text in hashes if not found[text]]:
            found |= {text: [match] for text, match in unlisted(others).items()}

        paths = [text for text in texts if not found.get(text)]  # a file can be named like a hash
        found.update(zip(paths, self._find_paths(paths), strict=True))
        if within is not None:
            root = location(within)
            is_source = pc.index(self._sources, root).as_py() >= 0
            found |= {text: _within(root, is_source, text, found[text]) for text in paths}
        else:  # a full path may lead through a link
            linked = [text for text in paths if not found[text] and text.startswith(("/", "../"))]
            real = [os.path.join(location(os.path.dirname(text)), os.path.basename(text)) for text in linked]
            found.update(zip(linked, self._find_paths(real), strict=True))
        return [_ranked(text, found[text], place) for place, text in enumerate(texts)]

    def _find_paths(self, paths: list[str]) -> list[list[Match]]:
        return self._find(paths, [path.count("/") + 1 for path in paths])


def _within(root: str, is_source: bool, reference: str, matches: list[Match]) -> list[Match]:
    """The matches under `root`. A file that only a source nested in it lists must be named from `root` down."""
    prefix = root.removesuffix("/") + "/"
    matches = [match for match in matches if match.path.startswith(prefix)]
    own = {match.path for match in matches if not is_source or match.source == root}
    return [match for match in matches if match.path in own or len(prefix + reference) >= len(match.path)]


def _ranked(reference: str, matches: list[Match], place: int) -> list[Match]:
    if len(matches) <= 1:
        return matches
    # Nested sources can list one file twice. The later row is the newer.
    current = list({match.path: match for match in matches}.values())
    if len({match.content_hash for match in current}) > 1:
        paths = listed([match.path for match in current])
        raise AmbiguousReference(
            f"{reference!r} matches different images. Give more of its path, or its content hash:{paths}", place
        )
    best = max(current, key=lambda match: match.status == "stored")
    return [best, *(match for match in matches if match is not best)]
