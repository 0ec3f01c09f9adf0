"""Carrying out removed.txt in the catalog and the shards."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, parquet, removals
from stores.catalog.writer import CatalogWriter
from stores.index import Marks
from stores.keys import packed
from stores.store import FeatureStore
from stores.upkeep import aside
from stores.upkeep.compact import drop_rows

ERASED_COLUMNS = ("features", "width", "height", "format", "progressive", "caption", "metadata")


def erased(rows: pa.Table, removed: frozenset[str]) -> pa.Table:
    """Catalog rows with nothing left of the removed contents but what names them."""
    is_removed = pc.is_valid(rows["content_hash"]).to_numpy().copy()
    is_removed[is_removed] = removals.among(rows["content_hash"].drop_null(), removed)
    blank = dict.fromkeys(name for name in ERASED_COLUMNS if name in rows.schema.names)
    return catalog.with_values(rows, is_removed, status=catalog.IGNORED, reason=catalog.REMOVED, retry=False, **blank)


def marked_as_removed(rows: pa.Table) -> list[str]:
    return rows["content_hash"].filter(catalog.has_reason(rows, catalog.REMOVED)).drop_null().to_pylist()


def erase_removed(store: FeatureStore) -> None:
    """This also finishes an interrupted `remove`, and restores a lost list. The caller holds the store's lock."""
    writer = CatalogWriter(store.root)
    for part in _parts_at_odds(writer):
        if lost := set(marked_as_removed(writer.read(part, ["content_hash", "reason"]))) - removals.read(store.root):
            removals.add(store.root, lost)
    if not (removed := removals.read(store.root)):
        return
    for part in _parts_at_odds(writer):
        writer.replace(part, erased(writer.read(part), removed))
    writer.commit()
    for feature_set in map(store.feature_set, store.recipes):
        doomed = Marks(feature_set.refresh()).mark(packed(list(removed)))
        if doomed.count:
            drop_rows(feature_set, doomed)
    for path in aside.holding(aside.shards(store.root), removed, or_unknown=False):
        aside.scrub(store.root, path, removed)


def _parts_at_odds(writer: CatalogWriter) -> list[str]:
    """Those that have more or fewer rows of removed contents than rows marked as removed."""
    hits = writer.index.find(packed(list(removals.read(writer.root))))
    files, counts = np.unique(hits.files, return_counts=True)
    held = Counter(dict(zip(map(writer.index.files.name_of, files.tolist()), counts.tolist(), strict=True)))
    return [name for name, part in writer.parts.items() if part.removed != held[name]]


def files_out_of_use(store: FeatureStore, hashes: frozenset[str]) -> list[Path]:
    """The damaged or stray copies of shards that may hold these contents."""
    sets = map(store.feature_set, store.recipes)
    strays = [path for held in sets for path in aside.stray_shards(held.folder, held.shard_type.suffix)]
    return aside.holding(aside.shards(store.root) + strays, hashes, or_unknown=True) if hashes else []


def ban(store: FeatureStore, hashes: frozenset[str]) -> None:
    """Add to removed.txt, and erase those contents everywhere. The caller holds the store's lock."""
    removals.add(store.root, hashes)
    for path in files_out_of_use(store, hashes):
        aside.scrub(store.root, path, removals.read(store.root))
    erase_removed(store)
    _scrub_catalog_copies(store.root)


def _scrub_catalog_copies(root: Path) -> None:
    """Cut the catalog files that a repair set aside down to their readable rows, less the removed captions."""
    for path in sorted(filter(Path.is_file, (root / aside.FOLDER / "catalog").rglob("*"))):
        groups = [group for group in parquet.salvage(path) if group.schema == catalog.SCHEMA]
        if groups:
            parquet.write(path, erased(pa.concat_tables(groups), removals.read(root)))
        elif b"caption" in path.read_bytes() or not parquet.salvage(path):
            path.unlink()
