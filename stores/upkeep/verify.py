"""Checking every checksum and every catalog row of a store, and keeping what is sound.

Repair deletes nothing: a file that it replaces or takes out of use goes to the folder `aside.FOLDER`.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, journal, manifest, parquet, removals
from stores.errors import DamagedStore
from stores.files import SPARES, StrPath, make_folder, names_in, read_all
from stores.keys import as_keys
from stores.references import HASH
from stores.shards import ArrayShard, Rows
from stores.store import FeatureStore
from stores.tags import TagShard
from stores.upkeep import aside, recipes
from stores.upkeep.remove import erase_removed
from stores.upkeep.unnamed import drop_spent_journal, unnamed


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
    with manifest.writing(root) if repair else nullcontext():
        # The catalog comes first: a running `extract` writes shards before the rows that promise them.
        parts = catalog.part_names(root)
        table = _check_catalog(root, findings, repair)
        _check_removals(root, table, findings, repair)
        for name, recipe in manifest.recipes(root).items():
            _check_shards(root, name, recipe, findings, repair)
            if recipe["kind"] == "tags" and not manifest.has_vocabulary(root, name, recipe):
                path = manifest.vocabulary_path(root, name)
                findings.problems.append(f"{path}: missing, or not the vocabulary that made {name}")
        _check_tables(root, findings)
        reader = FeatureStore(root)
        _check_promises(reader, table, findings, repair)
        _check_unnamed(reader, table, parts, findings, repair)
        for name in reader.recipes:
            if left := removals.among(reader.feature_set(name).keys, removals.read(root)).sum():
                findings.problems.append(f"{root / name}: still holds {left:,} removed images")
        if repair:
            erase_removed(reader)
            manifest.write(root, manifest.read(root))  # it has passed every check, so it may become the spare
    return findings


def _check_catalog(root: Path, findings: Findings, repair: bool) -> pa.Table:
    folder, spares = root / "catalog", root / SPARES / "catalog"
    problems: list[str] = []
    damaged: list[Path] = []
    incomplete = False

    def recover(name: str, fault: str) -> list[pa.Table]:
        nonlocal incomplete
        with suppress(DamagedStore, FileNotFoundError):
            whole = parquet.read(spares / name, catalog.SCHEMA.names)
            problems.append(f"{folder / name}: {fault}; its spare copy is whole")
            return [whole]
        incomplete = True
        sound = _salvage(folder / name) or _salvage(spares / name)
        problems.append(f"{folder / name}: {fault}; {sum(map(len, sound)):,} of its rows are readable")
        return sound

    def read(path: Path) -> tuple[str, list[pa.Table]]:
        try:
            return path.name, [parquet.read(path, catalog.SCHEMA.names)]
        except DamagedStore:
            damaged.append(path)
            return path.name, recover(path.name, "damaged")

    expected = names_in(spares, catalog.PART)
    parts = dict(read_all(folder, catalog.PART, read))
    for name in expected:
        if name not in parts and (spares / name).exists():  # or else a writer has folded it since
            parts[name] = recover(name, "missing")
    strays = [path for path in folder.rglob("[!._]*") if path.parent != folder or not catalog.PART.fullmatch(path.name)]
    strays = sorted(filter(Path.is_file, strays))
    problems += [f"{path}: no part of the catalog, though other programs would read it as one" for path in strays]
    if not parts:
        incomplete = True
        parts = {path.name: _salvage(path) for path in strays}  # it may only have been renamed
        problems.append(f"{folder}: missing, so the features can be found by content hash alone")

    groups = [group for name in sorted(parts) for group in parts[name]]
    table = catalog.latest(pa.concat_tables([catalog.SCHEMA.empty_table(), *groups]))
    if problems and repair:
        if incomplete:  # an archive may have lost the rows of some members, so it must not pass for finished
            members = pc.and_not(pc.is_valid(table["archive"]), catalog.has_reason(table, catalog.DROPPED))
            table = catalog.with_values(table, members, retry=True)
        for path in damaged + strays:
            aside.keep_copy(root, path)
        catalog.rewrite(root, table)
        for path in strays:
            path.unlink()
    findings.problems += problems
    return table


def _salvage(path: Path) -> list[pa.Table]:
    return [group for group in parquet.salvage(path) if group.schema == catalog.SCHEMA] if path.exists() else []


def _check_removals(root: Path, table: pa.Table, findings: Findings, repair: bool) -> None:
    """removed.txt must have all that its spare copy and the catalog know to be removed."""
    path, spare_path = removals.copies(root)
    spare = removals.lines(spare_path)  # first, as `remove` writes it last
    lines = removals.lines(path)
    marked = table["content_hash"].filter(catalog.has_reason(table, catalog.REMOVED)).drop_null().to_pylist()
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

    def fits(rows: Rows) -> bool:
        return list(rows.features.shape[1:]) == recipe["shape"] and rows.features.dtype == recipe["dtype"]

    def check(file: str) -> str | None:
        path = folder / file
        try:
            problem, sound = kind.inspect(path)
            if not problem and kind is ArrayShard and not fits(ArrayShard(path).map()):
                problem = f"its rows are not of the shape and type that {manifest.FILE} gives"
        except FileNotFoundError:  # compacted meanwhile, which checks the rows it moves
            return None
        if problem and repair:
            aside.keep_copy(root, path)
            saved = sound.save(folder) if sound is not None and len(sound.keys) and fits(sound) else None
            if saved != path:
                path.unlink()
        return problem and f"{path}: {problem}"

    files = names_in(folder, kind.suffix)
    findings.shards += len(files)
    with ThreadPoolExecutor(1 if repair else 4) as pool:
        findings.problems += filter(None, pool.map(check, files))
    for path in aside.stray_shards(folder, kind.suffix):
        findings.problems.append(f"{path}: no part of {name}")
        if repair:
            aside.move(root, path)


def _check_tables(root: Path, findings: Findings) -> None:
    for name in names_in(root / "tables", ".parquet"):
        try:
            parquet.read(root / "tables" / name)
        except DamagedStore:
            findings.problems.append(f"{root / 'tables' / name}: damaged; make it again with `pool5 import --replace`")


def _check_promises(store: FeatureStore, table: pa.Table, findings: Findings, repair: bool) -> None:
    """Every set that a catalog row names must hold its content. Repair marks rows as lost, or as found again."""
    lost = catalog.has_reason(table, catalog.LOST).to_numpy()
    rows = np.flatnonzero(lost | pc.is_valid(table["features"]).to_numpy())
    keys = as_keys(table["content_hash"].take(rows))
    wanted = ~removals.among(keys, removals.read(store.root))  # a `remove` may be at work
    rows, keys = rows[wanted], keys[wanted]
    promises = table["features"].take(rows).fill_null("").combine_chunks().dictionary_encode()
    promised_sets: list[list[str]] = [value.split(",") if value else [] for value in promises.dictionary.to_pylist()]
    if unknown := {name for names in promised_sets for name in names} - store.recipes.keys():
        raise manifest.beyond_use(store.root, f"has lost the feature set {unknown.pop()}")

    arrays = sorted(name for name, recipe in store.recipes.items() if recipe["kind"] == "array")
    held = {name: store.feature_set(name).index.has(keys) for name in store.recipes}
    wrong = np.zeros(len(rows), bool)
    for name in store.recipes:
        origin = name if name in arrays else manifest.EMBEDDING  # lost tags are made again from the embeddings
        promised = np.array([origin in names for names in promised_sets], bool)[promises.indices.to_numpy()]
        if (lacking := promised & ~held[name]).any():
            example = table["path"][rows[lacking][0]].as_py()
            findings.problems.append(
                f"{store.root / name}: no row for {lacking.sum():,} stored files, such as {example}"
            )
            wrong |= lacking & (name in arrays)
    patterns = np.array([held[name] for name in arrays], bool).reshape(len(arrays), len(rows)).T  # (rows, arrays)
    back = lost[rows] & patterns.any(axis=1)
    findings.found_again = int(back.sum())
    if back.any() and repair:
        findings.problems.append(
            f"{store.root / 'catalog'}: {back.sum():,} files were marked as lost, and have features"
        )
    if not repair or not (wrong := wrong | back).any():
        return
    for pattern in np.unique(patterns[wrong], axis=0):
        mask = np.zeros(len(table), bool)
        mask[rows[wrong & (patterns == pattern).all(axis=1)]] = True
        if left := ",".join(compress(arrays, pattern)):
            table = catalog.with_values(table, mask & lost, status=catalog.STORED, reason=None, retry=False)
        else:
            table = catalog.with_values(table, mask, status=catalog.SET_ASIDE, reason=catalog.LOST, retry=True)
        table = catalog.with_values(table, mask, features=left or None)
    catalog.rewrite(store.root, table)


def _check_unnamed(store: FeatureStore, table: pa.Table, parts: list[str], findings: Findings, repair: bool) -> None:
    """Count the features that have no row. Repair keeps them, as an imported table or the next run may need them."""
    keys, root = unnamed(store, table), store.root
    findings.unnamed = len(keys)
    is_explained = journal.is_unfinished(root) or (not repair and catalog.part_names(root) != parts)
    if len(keys) and not is_explained:
        findings.problems.append(
            f"{root / 'catalog'}: no row names {len(keys):,} images that have features, such as {keys[0].decode()}"
        )
    if repair and len(keys):
        make_folder(root / journal.FOLDER)
    elif repair:
        drop_spent_journal(store)
