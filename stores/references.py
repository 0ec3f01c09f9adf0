"""Finds the catalog rows of image references: a trailing part of a path, the crawl's URL, or a content hash."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from stores.catalog import STORED, entries
from stores.catalog.reader import Catalog, Match
from stores.errors import AmbiguousReference
from stores.files import StrPath
from stores.keys import HASH
from stores.names import escape, listed

FIRST_BATCH = 16  # batches of references grow, so that a name that thousands of files have is refused early
BATCH_GROWTH = 16
LARGEST_BATCH = 262_144
_SURROGATE = re.compile("[\udc80-\udcff]")  # how os.listdir gives an undecodable byte


def location(path: StrPath) -> str:
    """A folder or URL as the catalog's `source` spells it."""
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else escape(os.path.realpath(os.path.expanduser(text)))


def tidy(reference: StrPath) -> str:
    """A reference as the catalog would spell it."""
    text = os.fspath(reference)
    if not text.isprintable() and _SURROGATE.search(text):
        text = escape(text)
    return text if "://" in text else os.path.normpath(text)


def ends_with(path: str, reference: str) -> bool:
    """Whether a reference is this full path, or its last parts."""
    return path == reference or (path.endswith(f"/{reference}") and not reference.startswith("/"))


def ending_with(references: Iterable[str], paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each (reference, full path) that match. It uses no index, so it is for the few paths with no row."""
    wanted = set(references)
    for path in paths:
        parts = path.split("/")
        tails = {"/".join(parts[start:]) for start in range(len(parts))}
        for reference in tails & wanted:
            yield reference, path


class Resolver:
    """Finds the rows that references name. With `within`, only paths under that folder count."""

    def __init__(
        self, catalog: Catalog, within: StrPath | None, without_rows: Callable[[list[str]], dict[str, Match]]
    ) -> None:
        """`without_rows` looks up the content hashes that no catalog row has."""
        self._catalog = catalog
        self._without_rows = without_rows
        self._folder: str | None = None
        self._parts: list[str] | None = None  # to search, if not all
        self._folder_is_source = False
        if within is not None:
            self._folder = location(within)
            self._parts = [name for name, part in catalog.parts.items() if part.may_hold(self._folder)]
            self._folder_is_source = self._folder in catalog.sources

    def matches(self, references: Sequence[StrPath]) -> list[list[Match]]:
        """Every row that each reference names, stored ones first. One that names different contents is an error."""
        texts = [tidy(reference) for reference in references]
        found: dict[str, list[Match]] = {}
        for batch in _growing_batches(list(dict.fromkeys(texts))):
            for text, matches in self._find(batch).items():
                if len(matches) > 1:
                    matches.sort(key=lambda match: match.status != STORED)
                    if len({match.content_hash for match in matches}) > 1:
                        raise AmbiguousReference(
                            f"{text!r} matches different images. Give more of its path, or its content hash:"
                            + listed([match.path for match in matches]),
                            texts.index(text),
                        )
                found[text] = matches
        return [found[text] for text in texts]

    def _find(self, texts: list[str]) -> dict[str, list[Match]]:
        """Try each text as a hash, a path, a URL and a path through a link, until one of those matches."""
        found: dict[str, list[Match]] = {text: [] for text in texts}

        def look_up(find: Callable[[list[str]], list[list[Match]]], candidates: Iterable[str]) -> None:
            if unmatched := [text for text in candidates if not found[text]]:
                found.update(zip(unmatched, find(unmatched), strict=True))

        hashes = [text for text in texts if HASH.fullmatch(text)]
        look_up(self._catalog.holding, hashes)
        look_up(self._by_hash_without_row, hashes)
        look_up(self._by_path, texts)  # a file can be named like a hash
        look_up(self._by_url, (text for text in texts if "://" in text))
        if self._folder is None:
            look_up(self._by_real_path, (text for text in texts if text.startswith(("/", "../"))))
        return found

    def _by_hash_without_row(self, hashes: list[str]) -> list[list[Match]]:
        known = self._without_rows(hashes)
        return [[known[key]] if key in known else [] for key in hashes]

    def _by_path(self, references: list[str]) -> list[list[Match]]:
        lowest, highest = entries.ending_keys(references)
        hits = self._catalog.index.find(lowest, highest, among=self._parts)
        candidates = self._catalog.matches(hits, len(references))
        return [
            [match for match in matches if ends_with(match.path, text) and self._is_within(match, text)]
            for text, matches in zip(references, candidates, strict=True)
        ]

    def _by_real_path(self, paths: list[str]) -> list[list[Match]]:
        """Follow the symbolic links in each path's folders."""
        return self._by_path([os.path.join(location(os.path.dirname(path)), os.path.basename(path)) for path in paths])

    def _by_url(self, urls: list[str]) -> list[list[Match]]:
        """A download that failed does not count beside one that gave a picture."""
        hits = self._catalog.index.find(entries.url_keys(pa.array(urls, pa.string())), among=self._parts)
        found = []
        for candidates in self._catalog.matches(hits, len(urls)):
            matches = [match for match in candidates if self._is_within(match, match.path)]
            pictures = [match for match in matches if match.content_hash]
            found.append(pictures or matches)
        return found

    def _is_within(self, match: Match, reference: str) -> bool:
        """Whether a match is under the folder `within`.

        If that folder is a source, and the match is of another source inside it, the reference must give the whole
        path from that folder on.
        """
        if self._folder is None:
            return True
        prefix = self._folder.removesuffix("/") + "/"
        if not match.path.startswith(prefix):
            return False
        is_of_inner_source = self._folder_is_source and len(str(match.source)) > len(self._folder)
        return not is_of_inner_source or len(prefix) + len(reference) >= len(match.path)


def _growing_batches(texts: list[str]) -> Iterator[list[str]]:
    start = 0
    size = FIRST_BATCH
    while start < len(texts):
        yield texts[start : start + size]
        start += size
        size = min(BATCH_GROWTH * size, LARGEST_BATCH)
