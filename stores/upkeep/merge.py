"""Bringing other stores into one. They are only read, and a merge that is killed can be run again."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from stores import catalog, journal, manifest, removals, runs
from stores.batches import batched
from stores.catalog.writer import CatalogWriter
from stores.errors import DamagedStore, InputError
from stores.files import StrPath, copy_file, exclusive, make_folder, sync
from stores.keys import KeyIndex, join
from stores.names import escape, listed
from stores.sets import KEYS_AT_ONCE, FeatureSet
from stores.store import FeatureStore
from stores.tables.imported import merge_tables
from stores.upkeep import recipes
from stores.upkeep.erase import ban, erased
from stores.upkeep.verify_promises import Promises


@dataclass
class Merged:
    """What `merge` did."""

    run: str = ""
    rows: int = 0  # of the other stores' catalogs
    images: int = 0  # that the store did not have
    linked: int = 0  # shards that now share their disk space with the other store's
    copied: int = 0
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        text = (
            f"Merged {self.rows:,} catalog rows and {self.images:,} new images as run {self.run}. "
            f"{self.linked:,} shards were linked, and {self.copied:,} copied."
        )
        return text + (f"\nThe result may be incomplete:{listed(self.warnings)}" if self.warnings else "")


@contextmanager
def merging(others: Sequence[StrPath], store: StrPath) -> Iterator[Merged]:
    """Merge, and keep the store's lock for the caller's own last steps."""
    root = manifest.locate(store)
    sources = [FeatureStore(other) for other in dict.fromkeys(manifest.locate(other).resolve() for other in others)]
    if not sources or root.resolve() in [other.root for other in sources]:
        raise InputError(f"Name the stores to merge into {root}, which must not be among them.")
    with ExitStack() as stack:
        for other in sources:
            with suppress(InputError):  # a store that cannot be written to has no writer
                stack.enter_context(exclusive(other.root / ".lock"))
        _check_recipes([FeatureStore(root), *sources] if (root / manifest.FILE).exists() else sources)
        for other in sources:
            _require_whole(other)
        manifest.create(root)
        stack.enter_context(manifest.writing(root))
        make_folder(root / manifest.RUN_FOLDER)  # explains the features that have no rows yet
        run = runs.begin(root, "merge", [escape(str(other.root)) for other in sources], datetime.now(UTC))
        known = {record.id: record for record in FeatureStore(root).run_records()}
        theirs = {record.id: record for other in sources for record in other.run_records()}
        news = [record for name, record in theirs.items() if _may_bring_rows(known.get(name))]
        run = replace(run, merged=list(dict.fromkeys([*run.merged, *(record.id for record in news)])))
        runs.record(root, *news, run)

        result = Merged(run.id, warnings=_warnings(sources, root))
        if removed := frozenset().union(*(removals.read(other.root) for other in sources)):
            ban(FeatureStore(root), removed)
        for other in sources:
            _bring(other, root, result)
        yield result
        runs.end(root, run, runs.DONE, {name: n for name, n in asdict(result).items() if isinstance(n, int)})


def _may_bring_rows(ours: runs.Run | None) -> bool:
    """A run that had not succeeded when it was last merged may have been continued since."""
    return ours is None or ours.outcome != runs.DONE


def _comparable(recipe: manifest.Recipe) -> manifest.Recipe:
    """A model's files may lie anywhere, and a user's labels give other last digits on each machine."""
    recipe = recipe | {"origin": None}
    return recipe | {"vocabulary_hash": None} if "labels_hash" in recipe else recipe


def _check_recipes(stores: list[FeatureStore]) -> None:
    first: dict[str, FeatureStore] = {}
    for store in stores:
        for name in store.recipes:
            one, other = (_comparable(s.recipes[name]) for s in (first.setdefault(name, store), store))
            for key in manifest.differences(one, other):
                remedy = "Run `pool5 tag` on both" if one["kind"] == "tags" else "Extract one of them again"
                raise InputError(
                    f"Nothing was merged, as {name} has {key} = {one.get(key)!r} in {first[name].root} and "
                    f"{other.get(key)!r} in {store.root}. {remedy}, so that they agree."
                )


def _require_whole(store: FeatureStore) -> None:
    """A store that has lost features would bring rows that lead nowhere."""
    recipes.require_every_shard(store)
    if problems := store.current_catalog().retrying(lambda now: Promises(store, now, tags_too=False)).problems:
        raise DamagedStore(f"Nothing was merged. {problems[0]}. Run `pool5 verify --repair` on that store.")


def _warnings(sources: list[FeatureStore], root: Path) -> list[str]:
    last = {other.root: records[-1] for other in sources if (records := runs.read(other.root))}
    found = [f"the last run of {path} is {run.outcome}" for path, run in last.items() if run.outcome != runs.DONE]
    for inputs, count in dict.fromkeys((tuple(r.inputs), r.shard.split("/")[1]) for r in last.values() if r.shard):
        present = {run.shard for run in runs.read(root) if tuple(run.inputs) == inputs}
        if absent := [str(number) for number in range(int(count)) if f"{number}/{count}" not in present]:
            found.append(f"of the {count} shards of {inputs[0]}, these have not been merged: {', '.join(absent)}")
    return found


def _bring(other: FeatureStore, root: Path, result: Merged) -> None:
    """Features come before the rows that promise them."""
    for name, entry in manifest.read(other.root)["feature_sets"].items():
        if name not in manifest.recipes(root):
            if entry["recipe"]["kind"] == "tags":
                copy_file(manifest.vocabulary_path(other.root, name), manifest.vocabulary_path(root, name))
            manifest.register(root, name, entry["recipe"])
        for computed_with in entry["computed_with"]:
            manifest.register_all(root, {name: manifest.recipes(root)[name]}, computed_with)
    manifest.add_metadata_names(root, manifest.metadata_names(other.root))
    for folder in journal.FOLDER, journal.RUN_FOLDER, journal.FORGOTTEN:
        target = root / (folder if folder == journal.FORGOTTEN else journal.FOLDER)
        if (other.root / folder).exists() or (folder == journal.FOLDER and manifest.read(other.root)["format"] == 1):
            make_folder(target)
        for path in journal.files(other.root, folder):
            copy_file(path, target / path.name)

    store = FeatureStore(root)
    # Tags from a vocabulary with other last digits are made again.
    same = [n for n, r in other.recipes.items() if r.get("vocabulary_hash") == store.recipes[n].get("vocabulary_hash")]
    result.images += max((_bring_shards(other.feature_set(n), store.feature_set(n), result) for n in same), default=0)
    theirs, writer = other.current_catalog(), CatalogWriter(root)
    for batch in theirs.batches():
        rows = theirs.table(of_parts=batch)
        writer.put(erased(rows, removals.read(root)), _by_age)
        result.rows += len(rows)
    writer.merge_small(writer.written)
    writer.commit()
    merge_tables(other.root, root)


def _by_age(ours: pa.Table, theirs: pa.Table) -> pa.Table:
    """Where two stores saw one file or archive differently, the one that found it new later counts."""
    rows = pa.concat_tables([ours, theirs])
    files = catalog.codes(catalog.full_files(rows))
    is_theirs = np.arange(len(rows)) >= len(ours)
    latest = np.zeros((2, len(rows)), np.int64)  # by side and file
    np.maximum.at(latest, (is_theirs.astype(int), files), rows["first_seen"].cast(pa.int64()).to_numpy())
    theirs_counts = latest[1, files] >= latest[0, files]
    return rows.take(np.argsort(is_theirs == theirs_counts, kind="stable"))


def _bring_shards(theirs: FeatureSet, ours: FeatureSet, result: Merged) -> int:
    """Returns how many images were new."""
    count = 0
    removed = removals.read(ours.folder.parent)
    make_folder(ours.folder)
    for group in batched(theirs.distinct(), lambda kept: len(kept[1]), KEYS_AT_ONCE):
        keys = join([shard.keys for shard, _ in group])
        unwanted = KeyIndex(keys[ours.has(keys) | removals.among(keys, removed)])
        for shard, in_use in group:
            wanted = in_use & ~unwanted.has(shard.keys)
            count += int(wanted.sum())
            if wanted.all() and _link(shard.path, ours.folder / shard.path.name):
                result.linked += 1
            elif wanted.any():
                ours.shard_type.merge(ours.folder, [shard.take(np.flatnonzero(wanted))])
                result.copied += 1
        sync(ours.folder)
        ours.save_index()
    return count


def _link(source: Path, target: Path) -> bool:
    """Shards never change, so two stores can share one. False where the file system cannot link them."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP, errno.ENOSYS, errno.EEXIST):
            raise
        return False
    return True
