"""Checking every checksum and every catalog row of a store, and keeping what is sound.

Repair deletes nothing but indexes: a file that it replaces or takes out of use goes to the folder `aside.FOLDER`.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stores import index, journal, manifest, parquet, removals, runs
from stores.catalog import writer
from stores.catalog.reader import Catalog
from stores.catalog.writer import CatalogWriter
from stores.errors import DamagedStore
from stores.files import StrPath, make_folder, names_in
from stores.index import Index
from stores.keys import HASH, packed
from stores.shard_folder import ShardFolder
from stores.shards import ArrayShard, Rows
from stores.store import FeatureStore
from stores.tags import TagShard
from stores.upkeep import aside, recipes, verify_catalog
from stores.upkeep.erase import erase_removed, marked_as_removed
from stores.upkeep.unnamed import drop_spent_journal, unnamed
from stores.upkeep.verify_promises import Promises

THREADS = 3  # each maps a whole shard


@dataclass
class Findings:
    """What `verify` found."""

    shards: int = 0
    problems: list[str] = field(default_factory=list)  # with `repair`, what was found and mended
    unnamed: int = 0  # images with features and no catalog row; a problem only if no interrupted run explains them
    found_again: int = 0  # files marked as lost whose features are there; they can be read, so this is no damage


def verify(store: StrPath = "store", repair: bool = False) -> Findings:
    root = manifest.locate(store)
    findings = Findings(problems=recipes.check(root, repair))
    for name in ["catalog", *manifest.recipes(root)]:
        if recipes.is_dead_link(root / name):
            raise DamagedStore(
                f"{root / name} is a link to {(root / name).readlink()}, which is not there. Mount its disk. "
                "If it is gone for good, delete the link and run `pool5 verify --repair`."
            )
    with manifest.locked(root) if repair else nullcontext():
        can_look_up = _check_files(root, findings, repair)
        if repair:
            manifest.save_indexes(root)
        if can_look_up:
            _check_rows(FeatureStore(root), findings, repair)
        if repair:
            erase_removed(FeatureStore(root))
            manifest.write(root, manifest.read(root))  # it has passed every check, so it may become the spare
    return findings


def _check_files(root: Path, findings: Findings, repair: bool) -> bool:
    """Each file by itself. Returns whether the catalog and the indexes can be used."""
    sound_indexes = [_check_index(root, name, findings, repair) for name in ["catalog", *manifest.recipes(root)]]
    _check_runs(root, findings, repair)
    if repair:
        with suppress(DamagedStore):  # the next step mends the catalog
            writer.clear_leftovers(root)
        manifest.raise_format(root)
    problems, is_readable = verify_catalog.check(root, repair)
    findings.problems += problems
    if repair:
        manifest.migrate(root)
    _check_removals(root, Catalog(root).retrying(_marked_as_removed) if is_readable else [], findings, repair)
    for name, recipe in manifest.recipes(root).items():
        _check_shards(root, name, recipe, findings, repair)
        if recipe["kind"] == "tags" and not manifest.has_vocabulary(root, name, recipe):
            path = manifest.vocabulary_path(root, name)
            findings.problems.append(f"{path}: missing, or not the vocabulary that made {name}")
    _check_tables(root, findings)
    return is_readable and (repair or all(sound_indexes))


def _check_index(root: Path, name: str, findings: Findings, repair: bool) -> bool:
    try:
        Index.check(root / index.FOLDER / name)
    except DamagedStore:
        _reject_index(root, name, findings, repair)
        return False
    return True


def _reject_index(root: Path, name: str, findings: Findings, repair: bool) -> None:
    findings.problems.append(f"{root / index.FOLDER / name}: this index is damaged, and can be made again")
    if repair:
        shutil.rmtree(root / index.FOLDER / name)


def _check_runs(root: Path, findings: Findings, repair: bool) -> None:
    path, spare = runs.copies(root)
    try:
        if spare.exists() or path.exists():
            runs.parse(path)
    except (DamagedStore, FileNotFoundError):
        findings.problems.append(f"{path}: missing or damaged")
        if repair:
            if path.exists():
                aside.keep_copy(root, path)
            records: list[runs.Run] = []
            with suppress(DamagedStore, FileNotFoundError):
                records = runs.parse(spare)
            runs.write(root, records)


def _marked_as_removed(now: Catalog) -> list[str]:
    names = [name for name, part in now.parts.items() if part.removed]
    return [key for name in names for key in marked_as_removed(now.read(name, ["content_hash", "reason"]))]


def _check_removals(root: Path, marked: list[str], findings: Findings, repair: bool) -> None:
    """removed.txt must have all that its spare copy and the catalog know to be removed."""
    path, spare_path = removals.copies(root)
    spare = removals.lines(spare_path)  # first, as `remove` writes it last
    lines = removals.lines(path)
    hashes = set(filter(HASH.fullmatch, lines.union(spare, marked)))
    if lines <= hashes and spare <= hashes and hashes <= lines:
        return
    if lacking := len(hashes - lines):
        findings.problems.append(f"{path}: missing, or short of {lacking:,} removed images")
    if repair:
        if path.exists():
            aside.keep_copy(root, path)
        removals.write(root, hashes)
        if not lacking:
            findings.problems.append(f"{path}: had a line that is not a content hash")


def _check_shards(root: Path, name: str, recipe: manifest.Recipe, findings: Findings, repair: bool) -> None:
    folder, kind = root / name, TagShard if recipe["kind"] == "tags" else ArrayShard
    indexed = Index.load(root / index.FOLDER / name).files
    misindexed = []

    def fits(rows: Rows) -> bool:
        return list(rows.features.shape[1:]) == recipe["shape"] and rows.features.dtype == recipe["dtype"]

    def check(file: str) -> str | None:
        path = folder / file
        try:
            problem, sound = kind.inspect(path)
            if not problem and kind is ArrayShard and not fits(ArrayShard(path).take(np.arange(1))):
                problem = f"its rows are not of the shape and type that {manifest.FILE} gives"
            if not problem and file in indexed and indexed[file].key_sum != index.key_sum(packed(kind(path).keys)):
                misindexed.append(file)
        except FileNotFoundError:  # compacted meanwhile, which checks the rows it moves
            return None
        if problem and repair:
            aside.keep_copy(root, path)
            saved = sound.save(folder) if sound is not None and len(sound.keys) and fits(sound) else None
            if saved != path:
                path.unlink()
        return problem and f"{path}: {problem}"

    files = ShardFolder(folder, kind).names()
    findings.shards += len(files)
    with ThreadPoolExecutor(1 if repair else THREADS) as pool:
        findings.problems += filter(None, pool.map(check, files))
    if misindexed:
        _reject_index(root, name, findings, repair)
    for path in aside.stray_shards(folder, kind.suffix):
        findings.problems.append(f"{path}: no part of {name}")
        if repair:
            aside.move(root, path)


def _check_tables(root: Path, findings: Findings) -> None:
    for name in names_in(root / "tables", ".parquet"):
        try:
            for _ in parquet.parts(root / "tables" / name, parquet.ROW_GROUP):
                pass
        except DamagedStore:
            findings.problems.append(f"{root / 'tables' / name}: damaged; make it again with `pool5 import --replace`")


def _check_rows(store: FeatureStore, findings: Findings, repair: bool) -> None:
    """The catalog against the shards. A running `extract` writes shards before the rows that promise them."""
    root = store.root
    now = CatalogWriter(root) if repair else Catalog(root)
    promises = now.retrying(lambda catalog: Promises(FeatureStore(root), catalog))
    findings.problems += promises.problems
    findings.found_again = promises.found_again
    if isinstance(now, CatalogWriter):
        now.commit()
        if promises.found_again:
            findings.problems.append(
                f"{root / 'catalog'}: {promises.found_again:,} files were marked as lost, and have features"
            )
    _check_unnamed(store, findings, repair)
    for name in store.recipes:
        if left := store.feature_set(name).has(list(removals.read(root))).sum():
            findings.problems.append(f"{root / name}: still holds {left:,} removed images")


def _check_unnamed(store: FeatureStore, findings: Findings, repair: bool) -> None:
    """Count the features that have no row. Repair keeps them, as an imported table or the next run may need them."""
    root, now = store.root, Catalog(store.root)
    try:
        keys = now.retrying(lambda catalog: unnamed(store, catalog))
    except DamagedStore:
        if findings.problems:  # a shard whose keys cannot be read is among them
            return
        raise
    findings.unnamed = len(keys)
    if len(keys) and not journal.is_unfinished(root) and now.is_current():
        findings.problems.append(
            f"{root / 'catalog'}: no row names {len(keys):,} images that have features, such as {keys[0].decode()}"
        )
    if repair and len(keys):
        make_folder(root / journal.FOLDER)
    elif repair:
        drop_spent_journal(store)
