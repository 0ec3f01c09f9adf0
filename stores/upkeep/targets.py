"""Decides which contents the references given to `remove` mean."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from stores import journal, removals
from stores.errors import AmbiguousReference, InputError
from stores.keys import HASH, KeyIndex
from stores.names import listed
from stores.references import ending_with, ends_with, tidy
from stores.store import FeatureStore

Contents = dict[str, str]  # a content hash by full path


class Crawl:
    """Looks at the crawl's files for contents that the catalog has not seen.

    This base class sees no files. The subclass in pipeline.remove reads them.
    """

    unread: Collection[str] = ()  # files that are there and could not be read

    def locate(self, reference: str) -> str | None:
        """The full path of the file that a reference is, when taken as a path from the current folder."""
        return None

    def contents(self, paths: Collection[str]) -> Contents:
        """The contents of those among these paths that are new or changed."""
        return {}

    def search(self, references: Collection[str], in_any_archive: bool) -> Contents:
        """The contents of the new files in the store's sources that these references could name."""
        return {}

    def beside(self, paths: Collection[str]) -> Contents:
        """The contents of the new and changed files in the same folders as these."""
        return {}


@dataclass
class PathHistory:
    """The content hashes that one path holds and has held."""

    stored: str | None = None  # as its catalog row says
    on_disk: str | None = None  # if the file is new, or has changed since
    earlier: set[str] = field(default_factory=set)
    in_store: bool = False  # whether the catalog or the journal knows the path

    @property
    def current(self) -> set[str]:
        return {key for key in (self.stored, self.on_disk) if key}

    @property
    def contents(self) -> set[str]:
        return self.current | self.earlier


@dataclass
class Targets:
    """The contents to erase and to keep, each with its paths."""

    erase: dict[str, list[str]]
    keep: dict[str, list[str]]  # earlier contents that these other paths hold now


def choose(store: FeatureStore, images: Sequence[str], crawl: Crawl, unnamed: KeyIndex) -> Targets:
    """What to erase. `unnamed` holds the features that have no catalog row."""
    references = _with_hashes_for_urls(store, list(dict.fromkeys(map(tidy, images))))
    hash_like = [text for text in references if HASH.fullmatch(text.lower())]
    lowered = [text.lower() for text in hash_like]
    known_hashes = removals.read(store.root).intersection(lowered).union(store.holding(lowered))
    names = [text for text in references if text.lower() not in known_hashes]  # a file can be named like a hash
    paths, histories = _find_paths(store, names, crawl, unnamed)

    hashes = {text.lower() for text in hash_like if not paths.get(text)}
    names = [text for text in names if text.lower() not in hashes]
    unknown = [text for text in names if not any(histories[path].contents for path in paths[text])]
    if unknown:
        raise InputError(
            f"Nothing was removed, as these are neither images in the store {store.root}, nor pictures on disk, nor "
            f"content hashes of 32 hexadecimal digits. Correct them, or leave them out:{listed(unknown)}"
        )
    for text in names:
        _refuse_ambiguous(text, {path: histories[path] for path in paths[text]})
    named = {path: histories[path] for text in names for path in paths[text]}
    return _erase_or_keep(store, hashes, named, crawl)


def _with_hashes_for_urls(store: FeatureStore, references: list[str]) -> list[str]:
    """A URL means the picture that it gave, and not whatever else that picture's path has held."""
    urls = [text for text in references if "://" in text]
    hashes = {
        url: match.content_hash
        for url, match in zip(urls, store.resolve(urls), strict=True)
        if match and match.content_hash and not ends_with(match.path, url)
    }
    return [hashes.get(text, text) for text in references]


def _find_paths(
    store: FeatureStore, references: list[str], crawl: Crawl, unnamed: KeyIndex
) -> tuple[dict[str, set[str]], dict[str, PathHistory]]:
    """The full paths that each reference names, and the history of each of those."""
    paths: dict[str, set[str]] = defaultdict(set)
    histories: dict[str, PathHistory] = defaultdict(PathHistory)

    # A reference can be a path from the current folder.
    local_files = {}
    for text in references:
        if path := crawl.locate(text):
            local_files[text] = path
            paths[text].add(path)

    # The catalog is asked for each reference, and for the full path of each of those files.
    asked = [*references, *local_files.values()]
    for text, matches in zip([*references, *local_files], store.matches(asked), strict=True):
        for match in matches:
            paths[text].add(match.path)
            history = histories[match.path]
            history.stored = match.content_hash
            history.earlier.update(match.earlier.split(",") if match.earlier else [])
            history.in_store = True

    # The journal has the paths of features with no catalog row.
    noted = _journal_notes(store, asked)
    for path, key in noted:
        histories[path].earlier.add(key)
        histories[path].in_store = True
    for text, path in ending_with(references, [path for path, _ in noted]):
        paths[text].add(path)

    # A file with no row counts if it has features, or if the reference can mean nothing else.
    names = [text for text in references if not HASH.fullmatch(text.lower())]
    unmatched = {text for text in names if not paths[text]}
    has_unnamed = len(unnamed) > 0
    new_files = crawl.search(names if has_unnamed else unmatched, in_any_archive=has_unnamed)
    has_features = dict(zip(new_files, unnamed.has(list(new_files.values())), strict=True))
    for text, path in ending_with(names, new_files):
        if text in unmatched or has_features[path]:
            paths[text].add(path)

    # Any of the other paths may have changed on disk since the last run.
    other_paths = set().union(*paths.values()) - new_files.keys()
    for path, key in (new_files | crawl.contents(other_paths)).items():
        histories[path].on_disk = key
    return paths, histories


def _journal_notes(store: FeatureStore, references: list[str]) -> list[tuple[str, str]]:
    """The journal's (path, hash) of each content with features and no row, if its file's name is a reference's."""
    file_names = pa.array([posixpath.basename(text) for text in references], pa.large_string())
    folders = journal.FOLDER, journal.RUN_FOLDER, journal.FORGOTTEN
    found: list[tuple[str, str]] = []
    for _, notes in journal.read(path for folder in folders for path in journal.files(store.root, folder)):
        noted_names = pc.replace_substring_regex(notes["path"], "(?s).*/", "")
        notes = notes.filter(pc.is_in(noted_names, file_names))
        notes = notes.filter(~store.current_catalog().is_named(notes["content_hash"]))
        with_features = store.holding(notes["content_hash"].to_pylist()).keys() - removals.read(store.root)
        for note in notes.to_pylist():
            if note["content_hash"] in with_features:
                found.append((note["path"], note["content_hash"]))
    return found


def _refuse_ambiguous(reference: str, histories: dict[str, PathHistory]) -> None:
    """A reference may name several paths only if it makes no difference which one was meant."""
    in_store = {frozenset(history.contents) for history in histories.values() if history.in_store}
    known = frozenset().union(*in_store)
    others = {frozenset(history.contents) for history in histories.values() if not history.contents <= known}
    if len(in_store | others) > 1:
        raise AmbiguousReference(
            f"Nothing was removed, as {reference!r} matches files that hold or once held different images. "
            f"Give one of these full paths, or a content hash:{listed(sorted(histories))}"
        )


def _erase_or_keep(store: FeatureStore, hashes: set[str], named: dict[str, PathHistory], crawl: Crawl) -> Targets:
    """What the named paths hold is erased. What they held before is erased too, unless another path holds it now."""
    removed = removals.read(store.root)
    current = hashes.union(*(history.current for history in named.values()))
    earlier = set().union(*(history.earlier for history in named.values())) - current
    holders = _paths_in_catalog(store, current | earlier)

    # Since the last run, a content that has left a named path may have been renamed to a file beside it.
    changed = {path: history for path, history in named.items() if len(history.current) > 1}
    earlier_with_no_path = earlier - removed - holders.keys()
    overwritten = {path for path, history in named.items() if history.earlier & earlier_with_no_path}
    renamed: dict[str, list[str]] = defaultdict(list)
    in_catalog = {(path, key) for key, paths in holders.items() for path in paths}
    for path, key in crawl.beside(changed.keys() | overwritten).items():
        if path not in named and (path, key) not in in_catalog:
            renamed[key].append(path)
    _refuse_swapped(changed, renamed, settled=hashes | removed)

    keep = {}
    for key in earlier - removed:
        if paths := holders.get(key, []) + renamed.get(key, []):
            keep[key] = paths
    erase = {key: holders.get(key, []) for key in (current | earlier) - keep.keys()}
    for path, history in named.items():  # a content that no path holds is shown with one that did
        for key in history.contents:
            if key in erase and not erase[key]:
                erase[key] = [path]
    return Targets(erase, keep)


def _refuse_swapped(changed: dict[str, PathHistory], renamed: dict[str, list[str]], settled: set[str]) -> None:
    """Refuse a path whose stored picture now has another name, unless that picture is to be erased in any case."""
    for path, history in changed.items():
        key = str(history.stored)
        if key in renamed and key not in settled:
            raise AmbiguousReference(
                "Nothing was removed, as files have been renamed since the last run, and it is unclear which image "
                "is meant. Run `pool5 extract` first, or give one of these content hashes:"
                + listed([f"{key}  was {path}, and is now {renamed[key][0]}", f"{history.on_disk}  is now {path}"])
            )


def _paths_in_catalog(store: FeatureStore, hashes: set[str]) -> dict[str, list[str]]:
    """The full paths that hold each of these contents now. Contents with none are left out."""
    keys = sorted(hashes)
    found = store.current_catalog().holding(keys)
    return {key: [match.path for match in matches] for key, matches in zip(keys, found, strict=True) if matches}
