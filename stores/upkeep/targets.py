"""Which contents a request to `remove` means."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from stores import journal, removals
from stores.catalog.reader import Match
from stores.errors import AmbiguousReference, InputError
from stores.keys import HASH, KeyIndex
from stores.names import listed
from stores.references import ending_with, ends_with, tidy
from stores.store import FeatureStore

Contents = dict[str, str]  # a content hash by full path


class Crawl:
    """What the crawl's files hold that the catalog has not seen. This one sees no files: see pipeline.remove."""

    unread: Collection[str] = ()  # files that are there and could not be read

    def locate(self, reference: str) -> str | None:
        """The full path of the file that a reference is, when taken as a path from the current folder."""
        return None

    def contents(self, paths: Collection[str]) -> Contents:
        """Of those among these paths that are new or changed."""
        return {}

    def search(self, references: Collection[str], in_any_archive: bool) -> Contents:
        """Of the new files in the store's sources that these references could name."""
        return {}

    def beside(self, paths: Collection[str]) -> Contents:
        """Of the new and changed files in the same folders as these."""
        return {}


@dataclass
class History:
    """What one path holds and has held."""

    stored: str | None = None  # by its catalog row
    on_disk: str | None = None  # if the catalog has not seen that
    earlier: set[str] = field(default_factory=set)
    in_store: bool = False

    @property
    def current(self) -> set[str]:
        return {key for key in (self.stored, self.on_disk) if key}

    @property
    def contents(self) -> set[str]:
        return self.current | self.earlier


@dataclass
class Targets:
    """The outcome, as the paths behind each content hash."""

    erase: dict[str, list[str]]
    keep: dict[str, list[str]]  # earlier contents that these other paths hold now


def choose(store: FeatureStore, images: Sequence[str], crawl: Crawl, unnamed: KeyIndex) -> Targets:
    """What to erase. `unnamed` holds the features that have no catalog row."""
    references = _with_hashes_for_urls(store, list(dict.fromkeys(map(tidy, images))))
    hash_like = [text.lower() for text in references if HASH.fullmatch(text.lower())]
    known = removals.read(store.root).intersection(hash_like).union(store.holding(hash_like))
    names = [text for text in references if text.lower() not in known]  # a file can be named like a hash
    paths, histories = _follow(store, names, crawl, unnamed)

    hashes = {text.lower() for text in references if HASH.fullmatch(text.lower()) and not paths.get(text)}
    names = [text for text in names if text.lower() not in hashes]
    if unknown := [text for text in names if not any(histories[path].contents for path in paths[text])]:
        raise InputError(
            f"Nothing was removed, as these are neither images in the store {store.root}, nor pictures on disk, nor "
            f"content hashes of 32 hexadecimal digits. Correct them, or leave them out:{listed(unknown)}"
        )
    for text in names:
        _refuse_several(text, {path: histories[path] for path in paths[text]})
    named = {path: histories[path] for text in names for path in paths[text]}
    return _sort_out(store, hashes, named, crawl)


def _with_hashes_for_urls(store: FeatureStore, references: list[str]) -> list[str]:
    """A URL means the picture that it gave, and not whatever else that picture's path has held."""
    urls = [text for text in references if "://" in text]
    hashes = {
        url: match.content_hash
        for url, match in zip(urls, store.resolve(urls), strict=True)
        if match and match.content_hash and not ends_with(match.path, url)
    }
    return [hashes.get(text, text) for text in references]


def _follow(
    store: FeatureStore, references: list[str], crawl: Crawl, unnamed: KeyIndex
) -> tuple[dict[str, set[str]], dict[str, History]]:
    """The full paths that each reference names, and the history of each of those."""
    paths: dict[str, set[str]] = defaultdict(set)
    histories: dict[str, History] = defaultdict(History)
    files = {text: path for text in references if (path := crawl.locate(text))}
    asked = [*references, *files.values()]
    for text, matches in zip([*references, *files], store.matches(asked), strict=True):
        for match in matches:
            _add_row(histories[match.path], match)
            paths[text].add(match.path)
    for text, path in files.items():
        paths[text].add(path)

    noted = _noted(store, asked)
    for path, key in noted:
        histories[path].earlier.add(key)
        histories[path].in_store = True
    for text, path in ending_with(references, [path for path, _ in noted]):
        paths[text].add(path)

    # A file with no row counts if it has features, or if the reference can mean nothing else.
    names = [text for text in references if not HASH.fullmatch(text.lower())]
    unmatched = {text for text in names if not paths[text]}
    found = crawl.search(names if len(unnamed) else unmatched, in_any_archive=bool(len(unnamed)))
    has_features = dict(zip(found, unnamed.has(list(found.values())), strict=True))
    for text, path in ending_with(names, found):
        if text in unmatched or has_features[path]:
            paths[text].add(path)

    for path, key in (found | crawl.contents(set().union(*paths.values()) - found.keys())).items():
        histories[path].on_disk = key
    return paths, histories


def _noted(store: FeatureStore, references: list[str]) -> list[tuple[str, str]]:
    """The journal's paths and contents, for the features that no catalog row names and that may be meant."""
    found: list[tuple[str, str]] = []
    names = pa.array([text.rpartition("/")[2] for text in references], pa.large_string())
    folders = journal.FOLDER, journal.RUN_FOLDER, journal.FORGOTTEN
    for _, notes in journal.read(path for folder in folders for path in journal.files(store.root, folder)):
        notes = notes.filter(pc.is_in(pc.replace_substring_regex(notes["path"], "(?s).*/", ""), names))
        notes = notes.filter(~store.current_catalog().names(notes["content_hash"]))
        held = store.holding(notes["content_hash"].to_pylist()).keys() - removals.read(store.root)
        found += [(row["path"], row["content_hash"]) for row in notes.to_pylist() if row["content_hash"] in held]
    return found


def _add_row(history: History, match: Match) -> None:
    history.stored = match.content_hash
    history.earlier.update(match.earlier.split(",") if match.earlier else [])
    history.in_store = True


def _refuse_several(reference: str, histories: dict[str, History]) -> None:
    """A reference may name several paths only if it makes no difference which one was meant."""
    in_store = {frozenset(history.contents) for history in histories.values() if history.in_store}
    known = frozenset().union(*in_store)
    others = {frozenset(history.contents) for history in histories.values() if not history.contents <= known}
    if len(in_store | others) > 1:
        raise AmbiguousReference(
            f"Nothing was removed, as {reference!r} matches files that hold or once held different images. "
            f"Give one of these full paths, or a content hash:{listed(sorted(histories))}"
        )


def _sort_out(store: FeatureStore, hashes: set[str], named: dict[str, History], crawl: Crawl) -> Targets:
    """What the paths hold goes. What they held before goes unless another path holds it now."""
    current = hashes.union(*(history.current for history in named.values()))
    removed = removals.read(store.root)
    earlier = set().union(*(history.earlier for history in named.values())) - current
    holders = _holders(store, current | earlier)

    changed = {path: str(past.stored) for path, past in named.items() if past.stored and len(past.current) > 1}
    unheld = earlier - removed - holders.keys()
    at_stake = {path for path, past in named.items() if past.earlier & unheld}
    catalogued = {(path, key) for key, paths in holders.items() for path in paths}
    moved: dict[str, list[str]] = defaultdict(list)
    for path, key in crawl.beside(changed.keys() | at_stake).items():
        if path not in named and (path, key) not in catalogued:
            moved[key].append(path)
    for path, key in changed.items():
        if key in moved and key not in hashes and key not in removed:
            raise AmbiguousReference(
                "Nothing was removed, as files have been renamed since the last run, and it is unclear which image "
                "is meant. Run `pool5 extract` first, or give one of these content hashes:"
                + listed([f"{key}  was {path}, and is now {moved[key][0]}", f"{named[path].on_disk}  is now {path}"])
            )

    keep = {key: paths for key in earlier - removed if (paths := holders.get(key, []) + moved.get(key, []))}
    erase = {key: holders.get(key, []) for key in (current | earlier) - keep.keys()}
    for path, history in named.items():
        for key in history.contents:
            if key in erase and not erase[key]:
                erase[key] = [path]
    return Targets(erase, keep)


def _holders(store: FeatureStore, hashes: set[str]) -> dict[str, list[str]]:
    """The full paths for which the store gives each of these contents."""
    found = store.current_catalog().holding(keys := sorted(hashes))
    return {key: [match.path for match in matches] for key, matches in zip(keys, found, strict=True) if matches}
