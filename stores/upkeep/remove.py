"""Erasing images from a store, for deletion requests."""

from collections.abc import Callable, Sequence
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


@dataclass(frozen=True)
class Content:
    """One picture, with the paths that hold it (or the one that did) and the feature sets that have it."""

    content_hash: str
    paths: list[str]
    feature_sets: list[str]

    def __str__(self) -> str:
        more = f" and {len(self.paths) - 3:,} more" if len(self.paths) > 3 else ""
        return f"{self.content_hash}  {', '.join(self.paths[:3])}{more}".rstrip()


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
        erased, blocked = ("Would erase", "Would block") if self.dry_run else ("Erased", "Blocked")
        sections: dict[str, Sequence[object]] = {
            f"{blocked} these, which had no features in the store": self.blocked,
            "Kept these earlier contents, which other paths hold now (give the hash to erase one)": self.kept,
            f"{erased} all but the sound rows of other images from these damaged or stray files": self.scrubbed,
            "Could not read these files, so run this again if they have changed since the last run": self.unread,
        }
        count = len(self.erased)
        lines = [f"{erased} {count:,} image{'s' * (count != 1)}{':' if count else '.'}"]
        lines[0] += listed(list(map(str, self.erased)), count)
        lines += [f"{title}:{listed(list(map(str, items)), 20)}" for title, items in sections.items() if items]
        if self.unnamed:
            lines.append(f"Images with features and no catalog row: {self.unnamed:,}. `pool5 verify` explains.")
        lines.append("Nothing was changed." if self.dry_run else "Later runs will ignore them under any name.")
        if near := list(map(str, self.near_duplicates)):
            lines.append(f"These near-duplicates stay in the store (give the hash to erase one):{listed(near, 20)}")
        if self.not_compared:
            lines.append(
                f"Images whose near-duplicates were not looked for: {self.not_compared:,}. "
                "In a store with tags, `pool5 search --like FILE` finds those of a picture on disk."
            )
        return "\n".join(lines)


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
        may_have_orphans = journal.is_unfinished(reader.root) or manifest.read(reader.root)["format"] == 1
        orphans = unnamed.unnamed(reader, reader.current_catalog()) if may_have_orphans else as_keys([])
        targets = choose(reader, list(map(str, images)), crawl, KeyIndex(orphans))
        hashes = frozenset(targets.erase)
        near, not_compared = find_near(reader, sorted(hashes)) if find_near else ({}, 0)
        sets = reader.holding([*targets.erase, *targets.keep, *near])
        contents = [Content(key, paths, sets.get(key, [])) for key, paths in sorted(targets.erase.items())]
        files = files_out_of_use(reader, hashes)
        if not dry_run:
            absent = recipes.absent_sets(reader, _promised_sets(reader, hashes))
            ban(reader, hashes)
            if absent:
                raise Pool5Error(
                    f"The images are blocked, but {absent[0]} is missing or empty, so their features there were not "
                    "erased. Mount it and run this again. If it is gone for good, run `pool5 verify --repair`."
                )
    return Removal(
        dry_run=dry_run,
        erased=[content for content in contents if content.feature_sets],
        blocked=[content for content in contents if not content.feature_sets],
        kept=[Content(key, paths, sets.get(key, [])) for key, paths in sorted(targets.keep.items())],
        scrubbed=[escape(str(path)) for path in files],
        unread=sorted(crawl.unread),
        unnamed=int((~removals.among(orphans, hashes)).sum()),
        near_duplicates=[Content(key, paths, sets.get(key, [])) for key, paths in near.items()],
        not_compared=not_compared,
    )


def _promised_sets(store: FeatureStore, hashes: frozenset[str]) -> set[str]:
    """The sets that the catalog says these contents are in."""
    now = store.current_catalog()
    found: set[str] = set()
    for part in now.parts_of(now.index.find(packed(list(hashes)))):
        rows = now.read(part, ["content_hash", "features"])
        found |= catalog.promised_sets(rows["features"].filter(pc.is_in(rows["content_hash"], pa.array(list(hashes)))))
    return found
