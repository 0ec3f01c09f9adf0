"""Erases the contents that removed.txt lists from the catalog, the shards and the files out of use."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, parquet, removals
from stores.catalog.reader import Catalog
from stores.catalog.writer import CatalogWriter
from stores.index import EntryFlags, grouped
from stores.keys import packed
from stores.store import FeatureStore
from stores.upkeep import aside
from stores.upkeep.rewrite import drop_rows

ERASED_COLUMNS = ("features", "width", "height", "format", "progressive", "caption", "metadata")


def erased(rows: pa.Table, removed: frozenset[str]) -> pa.Table:
    """Catalog rows with nothing left of the removed contents but what names them."""
    is_removed = pc.is_valid(rows["content_hash"]).to_numpy().copy()
    is_removed[is_removed] = removals.among(rows["content_hash"].drop_null(), removed)
    blank = dict.fromkeys(name for name in ERASED_COLUMNS if name in rows.schema.names)
    return catalog.with_values(rows, is_removed, status=catalog.IGNORED, reason=catalog.REMOVED, retry=False, **blank)


def marked_as_removed(snapshot: Catalog, part: str) -> list[str]:
    """The content hashes of the rows that a part marks as removed."""
    rows = snapshot.read(part, ["content_hash", "reason"])
    return rows["content_hash"].filter(catalog.has_reason(rows, catalog.REMOVED)).drop_null().to_pylist()


def erase_removed(store: FeatureStore) -> None:
    """Erase all that removed.txt lists. The caller holds the store's lock.

    This also finishes an interrupted `remove`, and restores a lost removed.txt from the catalog.
    """
    writer = CatalogWriter(store.root)
    for part in _parts_that_disagree(writer):
        if unlisted := set(marked_as_removed(writer, part)) - removals.read(store.root):
            removals.add(store.root, unlisted)
    removed = removals.read(store.root)
    if not removed:
        return
    for part in _parts_that_disagree(writer):
        writer.replace(part, erased(writer.read(part), removed))
    writer.commit()
    for name in store.recipes:
        feature_set = store.feature_set(name)
        dropped = EntryFlags(feature_set.refresh())
        dropped.flag_keys(packed(list(removed)))
        if dropped.count:
            drop_rows(feature_set, dropped)
    for path in aside.holding(aside.shards(store.root), removed, or_unknown=False):
        aside.scrub(store.root, path, removed)


def _parts_that_disagree(writer: CatalogWriter) -> list[str]:
    """The parts that have more or fewer rows of contents in removed.txt than rows marked as removed."""
    index = writer.index
    hits = index.find(packed(list(removals.read(writer.root))))
    listed_rows = {index.files.name_of(file): len(places) for file, places in grouped(hits.files)}
    return [name for name, part in writer.parts.items() if part.removed != listed_rows.get(name, 0)]


def files_out_of_use(store: FeatureStore, hashes: frozenset[str]) -> list[Path]:
    """The damaged or stray copies of shards that may hold these contents."""
    if not hashes:
        return []
    paths = aside.shards(store.root)
    for name in store.recipes:
        feature_set = store.feature_set(name)
        paths += aside.stray_shards(feature_set.folder, feature_set.shard_type.suffix)
    return aside.holding(paths, hashes, or_unknown=True)


def ban(store: FeatureStore, hashes: frozenset[str]) -> None:
    """Add to removed.txt, and erase those contents everywhere. The caller holds the store's lock."""
    removals.add(store.root, hashes)
    for path in files_out_of_use(store, hashes):
        aside.scrub(store.root, path, removals.read(store.root))
    erase_removed(store)
    _scrub_catalog_copies(store.root)


def _scrub_catalog_copies(root: Path) -> None:
    """Cut the catalog files in damaged/ down to their readable rows, with the removed contents erased."""
    paths = [path for path in (root / aside.FOLDER / "catalog").rglob("*") if path.is_file()]
    for path in sorted(paths):
        readable = parquet.salvage(path)
        groups = [group for group in readable if group.schema == catalog.SCHEMA]
        if groups:
            parquet.write(path, erased(pa.concat_tables(groups), removals.read(root)))
        elif not readable or b"caption" in path.read_bytes():  # a readable part of format 1 has no captions, and stays
            path.unlink()
