"""`merge`: brings other stores into one. They are only read, and a merge that is killed can be run again."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from stores import catalog, journal, manifest, removals, runs
from stores.batches import batched
from stores.catalog.writer import CatalogWriter
from stores.errors import DamagedStore, InputError
from stores.files import StrPath, copy_file, exclusive, make_folder, sync
from stores.keys import join
from stores.names import escape, listed
from stores.sets import KEYS_AT_ONCE, FeatureSet
from stores.store import FeatureStore
from stores.tables.imported import merge_tables
from stores.upkeep import recipes, verify_features
from stores.upkeep.erase import ban, erased
from stores.upkeep.rewrite import KeptRows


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
    other_roots = dict.fromkeys(manifest.locate(other).resolve() for other in others)
    sources = [FeatureStore(other_root) for other_root in other_roots]
    if not sources or root.resolve() in other_roots:
        raise InputError(f"Name the stores to merge into {root}, which must not be among them.")
    with ExitStack() as locks:
        for other in sources:
            with suppress(InputError):  # a store that cannot be written to has no writer
                locks.enter_context(exclusive(other.root / ".lock"))
        _check_recipes([FeatureStore(root), *sources] if (root / manifest.FILE).exists() else sources)
        for other in sources:
            _require_whole(other)
        manifest.create(root)
        locks.enter_context(manifest.writing(root))
        make_folder(root / manifest.RUN_FOLDER)  # explains the features that have no rows yet
        run = _begin_run(root, sources)

        result = Merged(run.id, warnings=_unfinished_runs(sources) + _missing_shards(sources, root))
        removed = frozenset().union(*(removals.read(other.root) for other in sources))
        if removed:
            ban(FeatureStore(root), removed)
        for other in sources:
            _add_recipes(other.root, root)
            _copy_journal(other.root, root)
            _add_features(other, root, result)  # before the catalog rows that name them
            _add_catalog(other, root, result)
            merge_tables(other.root, root)
        yield result
        counts = {"rows": result.rows, "images": result.images, "linked": result.linked, "copied": result.copied}
        runs.end(root, run, runs.DONE, counts)


def _begin_run(root: Path, sources: list[FeatureStore]) -> runs.Run:
    """Record the merge, and before it the other stores' runs that may bring new rows."""
    run = runs.begin(root, "merge", [escape(str(other.root)) for other in sources], datetime.now(UTC))
    ours = {record.id: record for record in FeatureStore(root).run_records()}
    theirs = {record.id: record for other in sources for record in other.run_records()}
    # A run that had not succeeded when it was last merged may have been continued since.
    new = {
        run_id: record for run_id, record in theirs.items() if run_id not in ours or ours[run_id].outcome != runs.DONE
    }
    run = replace(run, merged=list(dict.fromkeys([*run.merged, *new])))
    runs.record(root, *new.values(), run)
    return run


def _comparable(recipe: manifest.Recipe) -> manifest.Recipe:
    """The recipe without the fields that may differ between machines."""
    recipe = recipe | {"origin": None}  # a model's files may lie anywhere
    if "labels_hash" in recipe:  # the embeddings of a user's labels differ in their last digits
        recipe["vocabulary_hash"] = None
    return recipe


def _check_recipes(stores: list[FeatureStore]) -> None:
    """Refuse stores that have different recipes for one feature set."""
    first_with: dict[str, FeatureStore] = {}
    for store in stores:
        for name in store.recipes:
            first = first_with.setdefault(name, store)
            one = _comparable(first.recipes[name])
            other = _comparable(store.recipes[name])
            if fields := manifest.differences(one, other):
                key = fields[0]
                remedy = "Run `pool5 tag` on both" if one["kind"] == "tags" else "Extract one of them again"
                raise InputError(
                    f"Nothing was merged, as {name} has {key} = {one.get(key)!r} in {first.root} and "
                    f"{other.get(key)!r} in {store.root}. {remedy}, so that they agree."
                )


def _require_whole(store: FeatureStore) -> None:
    """Refuse a store that has lost features, as it would bring rows that lead nowhere."""
    recipes.require_every_shard(store)
    found = store.current_catalog().retrying(lambda snapshot: verify_features.check(store, snapshot, tags_too=False))
    if found.problems:
        raise DamagedStore(f"Nothing was merged. {found.problems[0]}. Run `pool5 verify --repair` on that store.")


def _last_runs(stores: list[FeatureStore]) -> dict[Path, runs.Run]:
    records = {store.root: runs.read(store.root) for store in stores}
    return {root: its_runs[-1] for root, its_runs in records.items() if its_runs}


def _unfinished_runs(sources: list[FeatureStore]) -> list[str]:
    last = _last_runs(sources)
    return [f"the last run of {root} is {run.outcome}" for root, run in last.items() if run.outcome != runs.DONE]


def _missing_shards(sources: list[FeatureStore], root: Path) -> list[str]:
    """A warning for each crawl that was split by `--shard I/N`, if the store lacks some of its N runs."""
    split_runs = [run for run in _last_runs(sources).values() if run.shard]
    crawls = dict.fromkeys((tuple(run.inputs), str(run.shard).partition("/")[2]) for run in split_runs)
    warnings = []
    for inputs, count in crawls:
        present = {run.shard for run in runs.read(root) if tuple(run.inputs) == inputs}
        absent = [str(number) for number in range(int(count)) if f"{number}/{count}" not in present]
        if absent:
            warnings.append(f"of the {count} shards of {inputs[0]}, these have not been merged: {', '.join(absent)}")
    return warnings


def _add_recipes(other: Path, root: Path) -> None:
    """Add the other store's feature sets, vocabularies and `--metadata` names to store.json."""
    for name, entry in manifest.read(other)["feature_sets"].items():
        if name not in manifest.recipes(root):
            if entry["recipe"]["kind"] == "tags":
                copy_file(manifest.vocabulary_path(other, name), manifest.vocabulary_path(root, name))
            manifest.register(root, name, entry["recipe"])
        for computed_with in entry["computed_with"]:
            manifest.register_all(root, {name: manifest.recipes(root)[name]}, computed_with)
    manifest.add_metadata_names(root, manifest.metadata_names(other))


def _copy_journal(other: Path, root: Path) -> None:
    """Bring the notes that explain the other store's features with no catalog row."""
    if manifest.read(other)["format"] == 1:  # it kept no record of its interrupted runs
        make_folder(root / journal.FOLDER)
    targets = {journal.FOLDER: journal.FOLDER, journal.RUN_FOLDER: journal.FOLDER, journal.FORGOTTEN: journal.FORGOTTEN}
    for folder, target in targets.items():
        if (other / folder).exists():
            make_folder(root / target)
        for path in journal.files(other, folder):
            copy_file(path, root / target / path.name)


def _add_features(other: FeatureStore, root: Path, result: Merged) -> None:
    store = FeatureStore(root)
    new_images = 0
    for name, recipe in other.recipes.items():
        # Tags from a vocabulary with other last digits are left out, and the caller makes them again.
        if recipe.get("vocabulary_hash") == store.recipes[name].get("vocabulary_hash"):
            new_rows = _add_shards(other.feature_set(name), store.feature_set(name), result)
            new_images = max(new_images, new_rows)
    result.images += new_images


def _add_shards(theirs: FeatureSet, ours: FeatureSet, result: Merged) -> int:
    """Link each shard whose rows are all new, and copy the new rows of the others. Return how many rows were new."""
    new_rows = 0
    removed = removals.read(ours.folder.parent)
    make_folder(ours.folder)
    shards = (KeptRows(shard, in_use) for shard, in_use in theirs.distinct())
    for batch in batched(shards, lambda kept: len(kept.mask), KEYS_AT_ONCE):
        keys = join([shard.keys for shard, _ in batch])
        is_new = ~ours.has(keys) & ~removals.among(keys, removed)
        start = 0
        for shard, in_use in batch:
            is_wanted = in_use & is_new[start : start + len(in_use)]
            start += len(in_use)
            new_rows += int(is_wanted.sum())
            if is_wanted.all() and _link(shard.path, ours.folder / shard.path.name):
                result.linked += 1
            elif is_wanted.any():
                ours.shard_type.write(ours.folder, [shard.take(np.flatnonzero(is_wanted))])
                result.copied += 1
        sync(ours.folder)
        ours.save_index()
    return new_rows


def _add_catalog(other: FeatureStore, root: Path, result: Merged) -> None:
    theirs = other.current_catalog()
    writer = CatalogWriter(root)
    for batch in theirs.batches():
        rows = theirs.table(of_parts=batch)
        writer.put(erased(rows, removals.read(root)), _newer_side_last)
        result.rows += len(rows)
    writer.merge_small(writer.written)
    writer.commit()


def _newer_side_last(ours: pa.Table, theirs: pa.Table) -> pa.Table:
    """Join two stores' rows. For each file or archive, those of the store that found it new later come last."""
    rows = pa.concat_tables([ours, theirs])
    files = catalog.codes(catalog.full_files(rows))
    first_seen = rows["first_seen"].cast(pa.int64()).to_numpy()
    is_theirs = np.arange(len(rows)) >= len(ours)

    def latest_of_file(is_of_side: np.ndarray) -> np.ndarray:
        latest = np.zeros(len(rows), np.int64)
        np.maximum.at(latest, files[is_of_side], first_seen[is_of_side])
        return latest[files]

    theirs_is_newer = latest_of_file(is_theirs) >= latest_of_file(~is_theirs)
    is_of_newer_side = is_theirs == theirs_is_newer
    return rows.take(np.argsort(is_of_newer_side, kind="stable"))


def _link(source: Path, target: Path) -> bool:
    """Shards never change, so two stores can share one. False where the file system cannot link them."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP, errno.ENOSYS, errno.EEXIST):
            raise
        return False
    return True
