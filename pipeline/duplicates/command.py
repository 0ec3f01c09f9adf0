"""The `duplicates` command, which writes the clusters of a whole store as a table."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.duplicates.clustering import clusters
from pipeline.duplicates.index import Index
from pipeline.duplicates.scan import stored_keys
from pipeline.duplicates.whitening import THRESHOLD
from pipeline.tags.embeddings import require_embeddings
from stores import FeatureStore, InputError, parquet
from stores.catalog import entries
from stores.catalog.reader import Catalog
from stores.files import StrPath
from stores.keys import join, packed


def duplicates(store: StrPath = "store", out: StrPath | None = None, threshold: float | None = None) -> pa.Table:
    """The `content_hash` and `cluster` of each image that has a near-duplicate. `out` is a Parquet file to write.

    Clusters are numbered from 0, largest first, and each begins with its centre.
    """
    threshold = THRESHOLD if threshold is None else threshold
    if not 0 < threshold <= 1:
        raise InputError(
            f"--threshold is {threshold}. Give a cosine above 0 and at most 1; the default is {THRESHOLD}."
        )
    feature_store = FeatureStore(store)
    path = None if out is None else Path(out).expanduser()
    if path:
        _check_output(path, feature_store.root)
    require_embeddings(feature_store)

    keys = stored_keys(feature_store)
    is_overwritten = feature_store.current_catalog().retrying(lambda catalog: _is_overwritten(catalog, keys))
    keys = keys[~is_overwritten]
    found = clusters(Index(feature_store, keys), threshold)

    hashes = pa.array(join([keys[rows] for rows in found])).cast(pa.string())
    sizes = np.array([len(rows) for rows in found], int)
    table = pa.table({"content_hash": hashes, "cluster": np.repeat(np.arange(len(found)), sizes)})
    if path:
        parquet.write(path, table)
    return table


def describe(table: pa.Table) -> str:
    """The sentence that the command prints."""
    sizes = np.bincount(table["cluster"].to_numpy())
    if not len(sizes):
        return "No image has a near-duplicate."
    counted = "1 cluster" if len(sizes) == 1 else f"{len(sizes):,} clusters"
    return f"{len(table):,} images have a near-duplicate, in {counted}. The largest has {sizes[0]:,} images."


def _is_overwritten(catalog: Catalog, keys: np.ndarray) -> np.ndarray:
    """Which contents a file once held and none holds now. A file that was resized in place is not its own copy."""
    earlier_contents = np.flatnonzero(catalog.index.has(entries.earlier_keys(keys)))
    is_still_held = catalog.index.has(packed(keys[earlier_contents]))
    is_overwritten = np.zeros(len(keys), bool)
    is_overwritten[earlier_contents] = ~is_still_held
    return is_overwritten


def _check_output(path: Path, root: Path) -> None:
    """Refuse a file that could not be written, before any time is spent on the search."""
    if path.suffix.lower() != ".parquet" or path.is_dir():
        raise InputError(f"--out is {path}. Name a Parquet file, such as duplicates.parquet.")
    folders = [*path.absolute().parents, *path.resolve().parents]  # as written, and with links followed
    if any(folder.resolve() == root.resolve() for folder in folders):
        raise InputError(f"--out is {path}, inside the store. Give it a place outside {root}.")
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(
            f"Cannot write {path}: {existing} is not a folder that you may change. Give --out another place."
        )
