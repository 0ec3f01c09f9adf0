"""Stores made straight from arrays, for tests and benchmarks that need no extraction."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import FeatureStore, catalog, manifest, parquet, runs
from stores.catalog import format1
from stores.catalog.writer import CatalogWriter
from stores.keys import content_hash
from stores.shards import write_shard
from stores.tags import write_tags


def build_store(root, paths, arrays=None, tags=None, set_aside=(), source="/crawl", shard_rows=512, dtype="float16"):
    """Add images to a store, made if need be.

    `arrays` maps a set's name to one row per path, and `tags` is one list of labels per path.
    An image's content is taken to be its source and path.
    """
    root = Path(root)
    arrays = arrays or {}
    hashes = [content_hash(f"{source}/{path}".encode()) for path in paths]
    shards = [slice(start, start + shard_rows) for start in range(0, len(paths), shard_rows)]
    manifest.create(root)
    for name, values in arrays.items():
        is_map = values.ndim == 4
        _add_arrays(root, name, hashes, values, shards, dtype if is_map else "float16")
    if tags is None and manifest.EMBEDDING in arrays:
        tags = [["Thing"]] * len(paths)
    if tags is not None:
        _add_tags(root, hashes, tags, shards)
    common = {"source": source, "size": 1, "stamp": 0, "retry": False}
    stored = {**common, "status": "stored", "width": 640, "height": 480, "features": ",".join(arrays) or None}
    rows = [{**stored, "path": path, "content_hash": value} for path, value in zip(paths, hashes, strict=True)]
    rows += [{**common, "path": path, "status": "set_aside", "reason": "truncated"} for path in set_aside]
    put_rows(root, pa.Table.from_pylist(rows, catalog.SCHEMA))
    manifest.save_indexes(root)
    return FeatureStore(root)


def _add_arrays(root, name, hashes, values, shards, dtype):
    manifest.register(root, name, {"kind": "array", "weights": "none", "shape": [*values.shape[1:]], "dtype": dtype})
    for rows in shards:
        if dtype == "uint8":
            scales = values[rows].max(axis=(1, 2, 3)).astype(np.float32) / 255
            codes = np.rint(values[rows] / scales[:, None, None, None]).astype(np.uint8)
            write_shard(root / name, hashes[rows], codes, scales)
        else:
            write_shard(root / name, hashes[rows], values[rows].astype(np.float16, copy=False))


def _add_tags(root, hashes, tags, shards):
    """The vocabulary is an empty file, and a label's score is one over its rank."""
    vocabulary = manifest.vocabulary_path(root, "tags")
    vocabulary.parent.mkdir(exist_ok=True)
    vocabulary.write_bytes(b"")
    manifest.register(root, "tags", {"kind": "tags", "vocabulary_hash": content_hash(b"")})
    for rows in shards:
        scores = [[1 / rank for rank in range(1, len(labels) + 1)] for labels in tags[rows]]
        mids = [[f"/m/{label}" for label in labels] for labels in tags[rows]]
        columns = {
            "labels": pa.array(tags[rows], pa.list_(pa.string())),
            "scores": pa.array(scores, pa.list_(pa.float32())),
            "mids": pa.array(mids, pa.list_(pa.string())),
        }
        write_tags(root / "tags", hashes[rows], columns)


def put_rows(root, rows, afresh=False):
    """Add catalog rows in place of those of the same files or, with `afresh`, of all."""
    rows = catalog.with_values(rows, pc.is_null(rows["run"]), run="built", first_seen=datetime.now(UTC))
    writer = CatalogWriter(Path(root), afresh)
    writer.put(rows)
    writer.commit()


def to_format_1(root):
    """Turn a store into one of format 1, which has the same shards but no index, spare catalog or run records."""
    root = Path(root)
    rows = FeatureStore(root).catalog(format1.COLUMNS)
    for folder in "catalog", ".spare/catalog", ".index":
        shutil.rmtree(root / folder, ignore_errors=True)
    for path in runs.copies(root):
        path.unlink(missing_ok=True)
    parquet.write(root / "catalog/0000000007.parquet", rows)
    manifest.write(root, manifest.read(root) | {"format": 1})


def keys_in(feature_set):
    """The content hash of each row of a feature set."""
    return [key for keys in feature_set.key_batches() for key in keys.astype(str).tolist()]
