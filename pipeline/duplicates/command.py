"""`duplicates`: the clusters of a whole store, as a table."""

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
    """`content_hash` and `cluster` of each image that has a near-duplicate. `out` also gets them, as Parquet.

    Clusters are numbered from 0, largest first, and each begins with its centre.
    """
    threshold = THRESHOLD if threshold is None else threshold
    if not 0 < threshold <= 1:
        raise InputError(
            f"--threshold is {threshold}. Give a cosine above 0 and at most 1; the default is {THRESHOLD}."
        )
    reader = FeatureStore(store)
    path = None if out is None else _output(Path(out).expanduser(), reader.root)
    require_embeddings(reader)
    keys = stored_keys(reader)
    keys = keys[~reader.current_catalog().retrying(lambda now: _overwritten(now, keys))]
    found = clusters(Index(reader, keys), threshold)
    hashes = pa.array(join([keys[rows] for rows in found])).cast(pa.string())
    numbers = np.repeat(np.arange(len(found)), np.array([len(rows) for rows in found], int))
    table = pa.table({"content_hash": hashes, "cluster": numbers})
    if path:
        parquet.write(path, table)
    return table


def _overwritten(now: Catalog, keys: np.ndarray) -> np.ndarray:
    """Which contents a file once held and none holds now. A file that was resized in place is not its own copy."""
    gone = now.index.has(entries.earlier_keys(keys))
    gone[gone] = ~now.index.has(packed(keys[gone]))
    return gone


def describe(table: pa.Table) -> str:
    sizes = np.bincount(table["cluster"].to_numpy())
    if not len(sizes):
        return "No image has a near-duplicate."
    clusters = f"{len(sizes):,} cluster{'s' * (len(sizes) > 1)}"
    return f"{len(table):,} images have a near-duplicate, in {clusters}. The largest has {sizes[0]:,} images."


def _output(path: Path, root: Path) -> Path:
    """Refuse a file that could not be written, before any time is spent on the search."""
    if path.suffix.lower() != ".parquet" or path.is_dir():
        raise InputError(f"--out is {path}. Name a Parquet file, such as duplicates.parquet.")
    if any(folder.resolve() == root.resolve() for folder in [*path.absolute().parents, *path.resolve().parents]):
        raise InputError(f"--out is {path}, inside the store. Give it a place outside {root}.")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(
            f"Cannot write {path}: {folder} is not a folder that you may change. Give --out another place."
        )
    return path
