"""Which of a store's several sources a table's references mean. Crawlers reuse names, so a match is not enough."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from stores.catalog import columns, entries
from stores.catalog.reader import Catalog, Match
from stores.references import ends_with, tidy

PARTS_SAMPLED = 4  # of the catalog
NAMES_SAMPLED = 128  # the lowest of a source's names, where every counter starts, and as many from all over it
NAMES_AT_ONCE = 32


def count_endings(sources: list[str]) -> Counter[str]:
    """How many sources end in each trailing part of a path."""
    folders = [source.split("/") for source in sources]
    return Counter("/".join(parts[start:]) for parts in folders for start in range(len(parts)))


def names_its_source(reference: str, match: Match, endings: Counter[str]) -> bool:
    """Whether the reference could not mean a file, present or not, of any other source."""
    if reference == match.content_hash or reference.startswith(("/", "../")) or "://" in reference:
        return True
    parts = [part for part in reference.split("/") if part not in ("", ".")]
    folders = match.path.split("/")
    for depth in range(1, len(parts)):  # of the file under a source
        lead = "/".join(parts[:-depth])  # what the reference has of that source's own path
        if "/".join(folders[:-depth]) in endings and endings[lead] == 1:
            return True
    return False


def reused_name(catalog: Catalog, sources: Collection[str], references: Collection[str]) -> str | None:
    """A name like these references that another source has for another picture than these sources have.

    The references may then be that source's, and name files that it lacks.
    """
    others = [name for name, part in catalog.parts.items() if part.source not in sources]
    sample = iter(_sample(catalog, sources, {_pattern(tidy(reference)) for reference in references}))
    while others and (own := list(islice(sample, NAMES_AT_ONCE))):
        hits = catalog.index.find(*entries.ending_keys([name for name, _ in own]), among=others)
        for (name, content), matches in zip(own, catalog.matches(hits, len(own)), strict=True):
            if any(ends_with(match.path, name) and match.content_hash != content for match in matches):
                return name
    return None


def _sample(catalog: Catalog, sources: Collection[str], patterns: set[str]) -> list[tuple[str, str | None]]:
    names = sorted(_names(catalog, sources, patterns), key=lambda pair: (len(pair[0]), pair[0]))
    return names[:NAMES_SAMPLED] + names[NAMES_SAMPLED :: 1 + len(names) // NAMES_SAMPLED]


def _names(catalog: Catalog, sources: Collection[str], patterns: set[str]) -> Iterator[tuple[str, str | None]]:
    """The ends of these sources' paths that have one of the patterns, each with its content."""
    parts = [name for name, part in catalog.parts.items() if part.source in sources]
    rows = catalog.table(["source", "path", "content_hash"], parts[:PARTS_SAMPLED])
    depths = {pattern.count("/") + 1 for pattern in patterns}
    for path, content in zip(columns.full_paths(rows).to_pylist(), rows["content_hash"].to_pylist(), strict=True):
        for depth in depths:
            if _pattern(name := "/".join(path.split("/")[-depth:])) in patterns:
                yield name, content


def _pattern(name: str) -> str:
    """The same for names that are made in the same way, such as img_7.jpg and pic_0012.png."""
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "0", name))
