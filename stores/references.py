"""Image references: any trailing part of a path, the URL that the crawl gives, or a content hash."""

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
LARGEST_BATCH = 262_144


def location(path: StrPath) -> str:
    """A folder or URL as the catalog's `source` spells it."""
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else escape(os.path.realpath(os.path.expanduser(text)))


def tidy(reference: StrPath) -> str:
    """A reference as the catalog would spell it."""
    text = os.fspath(reference)
    if not text.isprintable():  # may be a name from os.listdir, whose undecodable bytes are surrogates
        text = escape(text) if re.search("[\udc80-\udcff]", text) else text
    return text if "://" in text else os.path.normpath(text)


def ends_with(path: str, reference: str) -> bool:
    return path == reference or (path.endswith(f"/{reference}") and not reference.startswith("/"))


def ending_with(references: Iterable[str], paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each reference with each of the full paths that it names. For the few paths that are not in the catalog."""
    wanted = set(references)
    for path in paths:
        parts = path.split("/")
        tails = {"/".join(parts[start:]) for start in range(len(parts))}
        yield from ((reference, path) for reference in tails & wanted)


class Resolver:
    """Finds the rows that references name. With `within`, only paths under that folder count."""

    def __init__(
        self, catalog: Catalog, within: StrPath | None, unlisted: Callable[[list[str]], dict[str, Match]]
    ) -> None:
        """`unlisted` finds the hashes that no row has."""
        self._catalog, self._unlisted = catalog, unlisted
        self._root = root = None if within is None else location(within)
        self._is_source = root is not None and root in catalog.sources
        self._parts = None if root is None else [name for name, part in catalog.parts.items() if part.may_hold(root)]

    def matches(self, references: Sequence[StrPath]) -> list[list[Match]]:
        """Every row that each reference names, the one that counts first."""
        texts = [tidy(reference) for reference in references]
        distinct = list(dict.fromkeys(texts))
        found: dict[str, list[Match]] = {}
        size = FIRST_BATCH
        while len(found) < len(distinct):
            for text, matches in self._find(distinct[len(found) : len(found) + size]).items():
                if len(matches := _ranked(matches)) > 1 and _differ(matches):
                    raise AmbiguousReference(
                        f"{text!r} matches different images. Give more of its path, or its content hash:"
                        + listed([match.path for match in matches]),
                        texts.index(text),
                    )
                found[text] = matches
            size = min(16 * size, LARGEST_BATCH)
        return [found[text] for text in texts]

    def _find(self, texts: list[str]) -> dict[str, list[Match]]:
        found: dict[str, list[Match]] = {text: [] for text in texts}
        if hashes := list(filter(HASH.fullmatch, texts)):
            found.update(zip(hashes, self._catalog.holding(hashes), strict=True))
        if others := [text for text in hashes if not found[text]]:
            found |= {text: [match] for text, match in self._unlisted(others).items()}
        paths = [text for text in texts if not found[text]]  # a file can be named like a hash
        found.update(zip(paths, self._by_path(paths), strict=True))
        urls = [text for text in paths if not found[text] and "://" in text]
        found.update(zip(urls, self._by_url(urls), strict=True))
        if self._root is None:  # a full path may lead through a link
            linked = [text for text in paths if not found[text] and text.startswith(("/", "../"))]
            real = [os.path.join(location(os.path.dirname(text)), os.path.basename(text)) for text in linked]
            found.update(zip(linked, self._by_path(real), strict=True))
        return found

    def _by_path(self, references: list[str]) -> list[list[Match]]:
        if not references:
            return []
        hits = self._catalog.index.find(*entries.ending_keys(references), among=self._parts)
        candidates = self._catalog.matches(hits, len(references))
        return [
            [match for match in matches if ends_with(match.path, text) and self._counts(match, len(text))]
            for text, matches in zip(references, candidates, strict=True)
        ]

    def _by_url(self, urls: list[str]) -> list[list[Match]]:
        """A download that failed does not count beside one that gave a picture."""
        if not urls:
            return []
        hits = self._catalog.index.find(entries.url_keys(pa.array(urls, pa.string())), among=self._parts)
        found = []
        for matches in self._catalog.matches(hits, len(urls)):
            matches = [match for match in matches if self._counts(match, len(match.path))]
            found.append([match for match in matches if match.content_hash] or matches)
        return found

    def _counts(self, match: Match, length: int) -> bool:
        """For a reference of this length. A file of a source inside the source `within` must be named from there."""
        if self._root is None:
            return True
        prefix = self._root.removesuffix("/") + "/"
        is_nested = len(str(match.source)) > len(self._root) and self._is_source
        return match.path.startswith(prefix) and (not is_nested or len(prefix) + length >= len(match.path))


def _differ(matches: list[Match]) -> bool:
    return len({match.content_hash for match in matches}) > 1


def _ranked(matches: list[Match]) -> list[Match]:
    return sorted(matches, key=lambda match: match.status != STORED) if len(matches) > 1 else matches
