"""Checking every checksum and every catalog row of a store, and keeping what is sound."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, parquet, removals
from stores.errors import DamagedStore
from stores.files import StrPath, names_in, read_all
from stores.keys import as_keys
from stores.shards import ArrayShard
from stores.store import FeatureStore
from stores.tags import TagShard
from stores.upkeep.remove import erase_removed


@dataclass
class Findings:
    shards: int = 0
    problems: list[str] = field(default_factory=list)  # with `repair`, what was found and mended


def verify(store: StrPath = "store", repair: bool = False) -> Findings:
    root, findings = manifest.locate(store), Findings()
    with manifest.writing(root) if repair else nullcontext():
        # The catalog comes first: a running `extract` writes shards before the rows that promise them.
        recipes = manifest.recipes(root)
        table = _check_catalog(root, findings, repair)
        for name, recipe in recipes.items():
            _check_shards(root / name, recipe, findings, repair)
            if recipe["kind"] == "tags" and not manifest.has_vocabulary(root, name, recipe):
                path = manifest.vocabulary_path(root, name)
                findings.problems.append(f"{path}: missing, or not the vocabulary that made {name}")
        for name in names_in(root / "tables", ".parquet"):
            try:
                parquet.read(root / "tables" / name)
            except DamagedStore:
                findings.problems.append(
                    f"{root / 'tables' / name}: damaged; make it again with `pool5 import --replace`"
                )
        reader = FeatureStore(root)
        _check_promises(reader, table, findings, repair)
        removed = sorted(removals.read(root))
        for name in reader.recipes:
            if left := reader.feature_set(name).index.has(removed).sum():
                findings.problems.append(f"{root / name}: still holds {left:,} removed images")
        if repair:
            erase_removed(reader)
    return findings


def _check_catalog(root: Path, findings: Findings, repair: bool) -> pa.Table:
    known = len(findings.problems)

    def read(path: Path) -> list[pa.Table]:
        try:
            return [parquet.read(path, catalog.SCHEMA.names)]
        except DamagedStore:
            sound = [group for group in parquet.salvage(path) if group.schema == catalog.SCHEMA]
            findings.problems.append(f"{path}: damaged; {sum(map(len, sound)):,} of its rows are readable")
            return sound

    parts = [group for groups in read_all(root / "catalog", ".parquet", read) for group in groups]
    if not names_in(root / "catalog", ".parquet"):
        findings.problems.append(f"{root / 'catalog'}: missing, so the features can be found by content hash alone")
    table = catalog.latest(pa.concat_tables([catalog.SCHEMA.empty_table(), *parts]))
    if len(findings.problems) > known and repair:
        # An archive may have lost the rows of some members, so it must not pass for finished.
        table = catalog.with_values(table, pc.is_valid(table["archive"]), retry=True)
        catalog.rewrite(root, table)
    return table


def _check_shards(folder: Path, recipe: manifest.Recipe, findings: Findings, repair: bool) -> None:
    kind = TagShard if recipe["kind"] == "tags" else ArrayShard

    def check(name: str) -> str | None:
        path = folder / name
        try:
            problem, sound = kind.inspect(path)
        except FileNotFoundError:  # compacted meanwhile, which checks the rows it moves
            return None
        if problem and repair:
            saved = sound.save(folder) if sound is not None and len(sound.keys) else None
            if saved != path:
                path.unlink()
        return problem and f"{path}: {problem}"

    names = names_in(folder, kind.suffix)
    findings.shards += len(names)
    with ThreadPoolExecutor(1 if repair else 4) as pool:
        findings.problems += filter(None, pool.map(check, names))


def _check_promises(store: FeatureStore, table: pa.Table, findings: Findings, repair: bool) -> None:
    """Every set that a catalog row names must hold that row's content."""
    lost: dict[str, list[int]] = {}
    tag_sets = [name for name, recipe in store.recipes.items() if recipe["kind"] == "tags"]
    mended = table
    for value in table["features"].drop_null().unique().to_pylist():
        alike = pc.equal(table["features"], value).fill_null(False).to_numpy()
        rows, hashes, names = np.flatnonzero(alike), as_keys(table["content_hash"].filter(alike)), value.split(",")
        tags = tag_sets if manifest.EMBEDDING in names else []
        held = np.stack([store.feature_set(name).index.has(hashes) for name in names + tags], axis=1)
        for name, column in zip(names + tags, held.T, strict=True):
            if not column.all():
                lost.setdefault(name, []).extend(rows[~column].tolist())
        held = held[:, : len(names)]  # lost tags are made again from the embeddings
        for pattern in np.unique(held[~held.all(axis=1)], axis=0):
            mask = np.zeros(len(table), bool)
            mask[rows[(held == pattern).all(axis=1)]] = True
            left = ",".join(name for name, has in zip(names, pattern, strict=True) if has)
            gone = {"status": catalog.SET_ASIDE, "reason": "features lost: run extract again", "retry": True}
            mended = catalog.with_values(mended, mask, features=left or None, **({} if left else gone))
    for name, places in lost.items():
        example = table["path"][places[0]].as_py()
        findings.problems.append(f"{store.root / name}: no row for {len(places):,} stored files, such as {example}")
    if repair and mended is not table:
        catalog.rewrite(store.root, mended)
