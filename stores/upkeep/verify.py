"""`verify`: checks every checksum and every catalog row of a store. With `repair`, it keeps what is sound.

Repair deletes nothing but indexes: a file that it replaces or takes out of use goes to the folder `aside.FOLDER`.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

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
from stores.upkeep import aside, recipes, unnamed, verify_catalog, verify_features, verify_manifest
from stores.upkeep.erase import erase_removed, marked_as_removed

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
    findings = Findings(problems=verify_manifest.check(root, repair))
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
    """Check each file by itself. Return whether the catalog and the indexes can be used."""
    sound_indexes = [_check_index(root, name, findings, repair) for name in ["catalog", *manifest.recipes(root)]]
    _check_runs(root, findings, repair)
    if repair:
        with suppress(DamagedStore):  # the next step mends the catalog
            writer.clear_leftovers(root)
        manifest.set_format_number(root)
    problems, is_readable = verify_catalog.check(root, repair)
    findings.problems += problems
    if repair:
        manifest.migrate(root)
    marked = Catalog(root).retrying(_marked_as_removed) if is_readable else []
    _check_removals(root, marked, findings, repair)
    for name, recipe in manifest.recipes(root).items():
        _check_shards(root, name, recipe, findings, repair)
        if recipe["kind"] == "tags" and not manifest.has_vocabulary(root, name, recipe):
            path = manifest.vocabulary_path(root, name)
            findings.problems.append(f"{path}: missing, or not the vocabulary that made {name}")
    _check_tables(root, findings)
    return is_readable and (repair or all(sound_indexes))


def _check_index(root: Path, name: str, findings: Findings, repair: bool) -> bool:
    """Return whether the index is sound."""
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


def _marked_as_removed(snapshot: Catalog) -> list[str]:
    parts = [name for name, part in snapshot.parts.items() if part.removed]
    return [key for part in parts for key in marked_as_removed(snapshot, part)]


def _check_removals(root: Path, marked: list[str], findings: Findings, repair: bool) -> None:
    """removed.txt must have all that its spare copy and the catalog know to be removed."""
    path, spare_path = removals.copies(root)
    spare = removals.lines(spare_path)  # first, as `remove` writes it last
    lines = removals.lines(path)
    hashes = set(filter(HASH.fullmatch, lines.union(spare, marked)))
    if lines == hashes and spare <= hashes:
        return
    lacking = len(hashes - lines)
    if lacking:
        findings.problems.append(f"{path}: missing, or short of {lacking:,} removed images")
    if repair:
        if path.exists():
            aside.keep_copy(root, path)
        removals.write(root, hashes)
        if not lacking:
            findings.problems.append(f"{path}: had a line that is not a content hash")


def _check_shards(root: Path, name: str, recipe: manifest.Recipe, findings: Findings, repair: bool) -> None:
    """Check the shards of one feature set, that its index has their keys, and that its folder has no other copies."""
    folder = root / name
    shard_type = TagShard if recipe["kind"] == "tags" else ArrayShard
    indexed = Index.load(root / index.FOLDER / name).files
    misindexed = []

    def check(shard_name: str) -> str | None:
        path = folder / shard_name
        try:
            problem, keys, sound_rows = shard_type.inspect(path)
        except FileNotFoundError:  # compacted meanwhile, which checks the rows it moves
            return None
        if sound_rows is not None and not _fits(sound_rows, recipe):
            problem = problem or f"its rows are not of the shape and type that {manifest.FILE} gives"
            sound_rows = None
        if problem:
            if repair:
                _replace_shard(root, path, folder, sound_rows)
            return f"{path}: {problem}"
        if keys is not None and shard_name in indexed and indexed[shard_name].key_sum != index.key_sum(packed(keys)):
            misindexed.append(shard_name)
        return None

    shard_names = ShardFolder(folder, shard_type).names()
    findings.shards += len(shard_names)
    with ThreadPoolExecutor(1 if repair else THREADS) as pool:
        findings.problems += [problem for problem in pool.map(check, shard_names) if problem]
    if misindexed:
        _reject_index(root, name, findings, repair)
    for path in aside.stray_shards(folder, shard_type.suffix):
        findings.problems.append(f"{path}: no part of {name}")
        if repair:
            aside.move(root, path)


def _fits(rows: Rows, recipe: manifest.Recipe) -> bool:
    return list(rows.features.shape[1:]) == recipe["shape"] and rows.features.dtype == recipe["dtype"]


def _replace_shard(root: Path, path: Path, folder: Path, sound_rows: Rows | None) -> None:
    """Take a damaged shard out of use, and write its sound rows into its feature set's folder."""
    aside.keep_copy(root, path)
    saved = sound_rows.save(folder) if sound_rows is not None and len(sound_rows.keys) else None
    if saved != path:
        path.unlink()


def _check_tables(root: Path, findings: Findings) -> None:
    for name in names_in(root / "tables", ".parquet"):
        try:
            for _ in parquet.parts(root / "tables" / name, parquet.ROW_GROUP):
                pass
        except DamagedStore:
            findings.problems.append(f"{root / 'tables' / name}: damaged; make it again with `pool5 import --replace`")


def _check_rows(store: FeatureStore, findings: Findings, repair: bool) -> None:
    """Check the catalog's rows against the shards, and the other way round."""
    root = store.root
    opened = CatalogWriter(root) if repair else Catalog(root)
    # The store is opened after the catalog, as a running `extract` writes shards before the rows that name them.
    found = opened.retrying(lambda snapshot: verify_features.check(FeatureStore(root), snapshot))
    findings.problems += found.problems
    findings.found_again = found.found_again
    if isinstance(opened, CatalogWriter):
        opened.commit()
        if found.found_again:
            findings.problems.append(
                f"{root / 'catalog'}: {found.found_again:,} files were marked as lost, and have features"
            )
    _check_unnamed(store, findings, repair)
    for name in store.recipes:
        left = store.feature_set(name).has(list(removals.read(root))).sum()
        if left:
            findings.problems.append(f"{root / name}: still holds {left:,} removed images")


def _check_unnamed(store: FeatureStore, findings: Findings, repair: bool) -> None:
    """Count the features that have no row. Repair keeps them, as an imported table or the next run may need them."""
    root = store.root
    opened = Catalog(root)
    try:
        keys = opened.retrying(lambda snapshot: unnamed.find(store, snapshot))
    except DamagedStore:
        if findings.problems:  # a shard whose keys cannot be read is among them
            return
        raise
    findings.unnamed = len(keys)
    if len(keys) and not journal.is_unfinished(root) and opened.is_current():
        findings.problems.append(
            f"{root / 'catalog'}: no row names {len(keys):,} images that have features, such as {keys[0].decode()}"
        )
    if repair and len(keys):
        make_folder(root / journal.FOLDER)
    elif repair:
        unnamed.drop_journal_if_all_named(store)
