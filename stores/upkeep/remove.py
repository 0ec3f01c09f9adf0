"""`remove`: erases images from a store for good, for deletion requests."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, journal, manifest, removals
from stores.errors import InputError, Pool5Error
from stores.files import StrPath
from stores.keys import KeyIndex, as_keys, packed
from stores.names import escape, listed
from stores.store import FeatureStore
from stores.upkeep import recipes, unnamed
from stores.upkeep.erase import ban, files_out_of_use
from stores.upkeep.targets import Crawl, choose

# Gives the paths of other contents that look like these hashes, and how many of the hashes it could not compare.
FindNear = Callable[[FeatureStore, Sequence[str]], tuple[dict[str, list[str]], int]]
LISTED_PATHS = 3  # of one picture
LISTED_LINES = 20  # of each list but that of the erased pictures


@dataclass(frozen=True)
class Content:
    """One picture, with the paths that hold it (or the one that did) and the feature sets that have it."""

    content_hash: str
    paths: list[str]
    feature_sets: list[str]

    def __str__(self) -> str:
        paths = ", ".join(self.paths[:LISTED_PATHS])
        if len(self.paths) > LISTED_PATHS:
            paths += f" and {len(self.paths) - LISTED_PATHS:,} more"
        return f"{self.content_hash}  {paths}".rstrip()


@dataclass(frozen=True)
class Removal:
    """What `remove` did, or with `dry_run` would do."""

    dry_run: bool
    erased: list[Content]
    blocked: list[Content]  # they had no features, and will get none
    kept: list[Content]  # earlier contents of the named paths that other paths hold now
    scrubbed: list[str]  # files out of use that could hold the pictures, and were cut down to their other sound rows
    unread: list[str]  # files that may have changed since the last run, and could not be read
    unnamed: int  # images left in the store that no path leads to
    near_duplicates: list[Content]  # left in the store, closest first
    not_compared: int  # images whose near-duplicates were not looked for

    def __str__(self) -> str:
        erased = "Would erase" if self.dry_run else "Erased"
        blocked = "Would block" if self.dry_run else "Blocked"
        sections: dict[str, Sequence[object]] = {
            f"{blocked} these, which had no features in the store": self.blocked,
            "Kept these earlier contents, which other paths hold now (give the hash to erase one)": self.kept,
            f"{erased} all but the sound rows of other images from these damaged or stray files": self.scrubbed,
            "Could not read these files, so run this again if they have changed since the last run": self.unread,
        }
        count = len(self.erased)
        noun = "image" if count == 1 else "images"
        lines = [f"{erased} {count:,} {noun}:{_list(self.erased, count)}" if count else f"{erased} 0 images."]
        lines += [f"{title}:{_list(items)}" for title, items in sections.items() if items]
        if self.unnamed:
            lines.append(f"Images with features and no catalog row: {self.unnamed:,}. `pool5 verify` explains.")
        lines.append("Nothing was changed." if self.dry_run else "Later runs will ignore them under any name.")
        if self.near_duplicates:
            title = "These near-duplicates stay in the store (give the hash to erase one)"
            lines.append(f"{title}:{_list(self.near_duplicates)}")
        if self.not_compared:
            lines.append(
                f"Images whose near-duplicates were not looked for: {self.not_compared:,}. "
                "In a store with tags, `pool5 search --like FILE` finds those of a picture on disk."
            )
        return "\n".join(lines)


def _list(items: Sequence[object], most: int = LISTED_LINES) -> str:
    return listed([str(item) for item in items], most)


def remove(
    images: Sequence[StrPath],
    store: StrPath = "store",
    *,
    dry_run: bool = False,
    crawl: Crawl | None = None,
    find_near: FindNear | None = None,
) -> Removal:
    """Erase what these references mean, under every name. `pipeline.remove` adds the `crawl` as it is on disk."""
    if not images:
        raise InputError("Name the images to remove, or give --from-file a list of them.")
    crawl = crawl or Crawl()
    with nullcontext() if dry_run else manifest.writing(store):
        reader = FeatureStore(store)
        recipes.require_every_shard(reader)
        may_have_unnamed = journal.is_unfinished(reader.root) or manifest.read(reader.root)["format"] == 1
        unnamed_keys = unnamed.find(reader, reader.current_catalog()) if may_have_unnamed else as_keys([])
        targets = choose(reader, list(map(str, images)), crawl, KeyIndex(unnamed_keys))
        hashes = frozenset(targets.erase)
        near, not_compared = find_near(reader, sorted(hashes)) if find_near else ({}, 0)
        sets_by_hash = reader.holding([*targets.erase, *targets.keep, *near])
        files = files_out_of_use(reader, hashes)
        if not dry_run:
            absent = recipes.absent_sets(reader, _sets_in_catalog(reader, hashes))
            ban(reader, hashes)
            if absent:
                raise Pool5Error(
                    f"The images are blocked, but {absent[0]} is missing or empty, so their features there were not "
                    "erased. Mount it and run this again. If it is gone for good, run `pool5 verify --repair`."
                )

    def contents(paths_by_hash: Iterable[tuple[str, list[str]]]) -> list[Content]:
        return [Content(key, paths, sets_by_hash.get(key, [])) for key, paths in paths_by_hash]

    banned = contents(sorted(targets.erase.items()))
    return Removal(
        dry_run=dry_run,
        erased=[content for content in banned if content.feature_sets],
        blocked=[content for content in banned if not content.feature_sets],
        kept=contents(sorted(targets.keep.items())),
        scrubbed=[escape(str(path)) for path in files],
        unread=sorted(crawl.unread),
        unnamed=int((~removals.among(unnamed_keys, hashes)).sum()),
        near_duplicates=contents(near.items()),
        not_compared=not_compared,
    )


def _sets_in_catalog(store: FeatureStore, hashes: frozenset[str]) -> set[str]:
    """The sets that the catalog says these contents are in."""
    snapshot = store.current_catalog()
    keys = list(hashes)
    found: set[str] = set()
    for part in snapshot.parts_of(snapshot.index.find(packed(keys))):
        rows = snapshot.read(part, ["content_hash", "features"])
        is_wanted = pc.is_in(rows["content_hash"], pa.array(keys))
        found |= catalog.promised_sets(rows["features"].filter(is_wanted))
    return found
