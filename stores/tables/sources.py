"""Tests whether a reference could mean a file of another source. Crawlers reuse names, so one match is not enough."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from stores.catalog import columns, entries
from stores.catalog.reader import Catalog, Match
from stores.references import ends_with, tidy

PARTS_SAMPLED = 4  # of the catalog
NAMES_SAMPLED = 128
NAMES_AT_ONCE = 32


class _File(NamedTuple):
    """The end of a file's path, and the file's content hash."""

    name: str
    content_hash: str | None


def count_endings(sources: list[str]) -> Counter[str]:
    """For each trailing part of a source's path, how many of the sources end in it."""
    endings: Counter[str] = Counter()
    for source in sources:
        folders = source.split("/")
        endings.update("/".join(folders[start:]) for start in range(len(folders)))
    return endings


def names_its_source(reference: str, match: Match, endings: Counter[str]) -> bool:
    """Whether the reference could not mean a file, present or not, of any other source."""
    if reference == match.content_hash or reference.startswith(("/", "../")) or "://" in reference:
        return True
    reference_parts = [part for part in reference.split("/") if part not in ("", ".")]
    path_parts = match.path.split("/")
    for depth in range(1, len(reference_parts)):  # of the file under a source
        folder = "/".join(path_parts[:-depth])
        folder_in_reference = "/".join(reference_parts[:-depth])
        is_a_source = folder in endings
        if is_a_source and endings[folder_in_reference] == 1:
            return True
    return False


def reused_name(catalog: Catalog, sources: Collection[str], references: Collection[str]) -> str | None:
    """A name like these references that means one picture in these sources, and another picture in another source.

    If there is one, the references may be that other source's, and name files that it lacks.
    """
    other_parts = [name for name, part in catalog.parts.items() if part.source not in sources]
    if not other_parts:
        return None
    sample = _sample_files(catalog, sources, references)
    for start in range(0, len(sample), NAMES_AT_ONCE):
        files = sample[start : start + NAMES_AT_ONCE]
        hits = catalog.index.find(*entries.ending_keys([file.name for file in files]), among=other_parts)
        for file, matches in zip(files, catalog.matches(hits, len(files)), strict=True):
            if any(ends_with(match.path, file.name) and match.content_hash != file.content_hash for match in matches):
                return file.name
    return None


def _sample_files(catalog: Catalog, sources: Collection[str], references: Collection[str]) -> list[_File]:
    """The files with the lowest names, where every counter starts, and about as many from all over the rest."""
    files = sorted(_files_named_alike(catalog, sources, references), key=lambda file: (len(file.name), file.name))
    step = 1 + len(files) // NAMES_SAMPLED
    return files[:NAMES_SAMPLED] + files[NAMES_SAMPLED::step]


def _files_named_alike(catalog: Catalog, sources: Collection[str], references: Collection[str]) -> Iterator[_File]:
    """Yield the files of these sources whose paths end in a name with the same pattern as a reference."""
    patterns = {_pattern(tidy(reference)) for reference in references}
    depths = {pattern.count("/") + 1 for pattern in patterns}
    parts = [name for name, part in catalog.parts.items() if part.source in sources]
    rows = catalog.table(["source", "path", "content_hash"], parts[:PARTS_SAMPLED])
    paths = columns.full_paths(rows).to_pylist()
    for path, content_hash in zip(paths, rows["content_hash"].to_pylist(), strict=True):
        for depth in depths:
            name = "/".join(path.split("/")[-depth:])
            if _pattern(name) in patterns:
                yield _File(name, content_hash)


def _pattern(name: str) -> str:
    """The name with `0` for each number and `a` for each word: img_7.jpg and pic_0012.png both give a_0.a."""
    without_numbers = re.sub(r"\d+", "0", name)
    return re.sub(r"[^\W\d_]+", "a", without_numbers)
