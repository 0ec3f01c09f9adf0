"""Shards of tags: Parquet files with one row per image."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stores import parquet
from stores.errors import DamagedStore
from stores.keys import Hashes, as_keys, digest
from stores.shards import Inspection

COLUMNS = ["content_hash", "labels", "scores", "mids"]
ROW_GROUP = 2048  # reading one image's tags decodes this many


class Tag(NamedTuple):
    """A label of an image, with its score and its Knowledge Graph id, if it has one."""

    label: str
    score: float
    mid: str | None


def write_tags(folder: Path, hashes: Hashes, columns: Mapping[str, pa.Array]) -> Path:
    """`columns` holds the list columns `labels`, `scores` and `mids`."""
    table = pa.table({"content_hash": pa.array(as_keys(hashes)).cast(pa.string()), **columns})
    return TagShard.write(folder, [table])


def to_tags(table: pa.Table) -> list[list[Tag]]:
    """The tags of each row of a table that has a tag shard's columns."""
    rows = zip(table["labels"].to_pylist(), table["scores"].to_pylist(), table["mids"].to_pylist(), strict=True)
    return [list(map(Tag, labels, scores, mids)) for labels, scores, mids in rows]


class TagShard:
    """One Parquet file of a tag set. It has the methods that FeatureSet uses on an ArrayShard."""

    suffix = ".parquet"

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def keys(self) -> np.ndarray:
        return as_keys(parquet.read(self.path, ["content_hash"])["content_hash"])

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def take(self, rows: np.ndarray) -> pa.Table:
        return parquet.take(self.path, rows, COLUMNS)

    @staticmethod
    def write(folder: Path, pieces: Sequence[pa.Table]) -> Path:
        """Write these rows as one new shard."""
        table = pa.concat_tables(pieces)
        path = folder / f"{digest(as_keys(table['content_hash']))}.parquet"
        parquet.write(path, table, ROW_GROUP)
        return path

    @classmethod
    def salvage_keys(cls, path: Path) -> np.ndarray | None:
        """All the keys of a file that may be damaged, or None if they cannot be trusted."""
        try:
            return cls(path).keys
        except DamagedStore:
            return None

    @staticmethod
    def inspect(path: Path) -> Inspection:
        """Check the whole file. No rows are salvaged, as tags can be made again from the embeddings."""
        try:
            table = parquet.read(path, COLUMNS)
        except DamagedStore:
            return Inspection("it is not readable Parquet, or fails its checksums")
        return Inspection(problem=None, keys=as_keys(table["content_hash"]))
