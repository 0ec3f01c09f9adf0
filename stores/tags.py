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

COLUMNS = ["content_hash", "labels", "scores", "mids"]
ROW_GROUP = 2048  # reading one image's tags decodes this many


class Tag(NamedTuple):
    label: str
    score: float
    mid: str | None


def write_tags(folder: Path, hashes: Hashes, columns: Mapping[str, pa.Array]) -> Path:
    """`columns` holds the list columns `labels`, `scores` and `mids`."""
    return TagShard.merge(folder, [pa.table({"content_hash": pa.array(as_keys(hashes)).cast(pa.string()), **columns})])


def to_tags(table: pa.Table) -> list[list[Tag]]:
    columns = (table[name].to_pylist() for name in ("labels", "scores", "mids"))
    return [list(map(Tag, *row)) for row in zip(*columns, strict=True)]


class TagShard:
    """One Parquet file."""

    suffix = ".parquet"

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def keys(self) -> np.ndarray:
        return as_keys(parquet.read(self.path, ["content_hash"])["content_hash"])

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def take(self, index: np.ndarray) -> pa.Table:
        return parquet.take(self.path, index, COLUMNS)

    @staticmethod
    def merge(folder: Path, parts: Sequence[pa.Table]) -> Path:
        table = pa.concat_tables(parts)
        path = folder / f"{digest(as_keys(table['content_hash']))}.parquet"
        parquet.write(path, table, ROW_GROUP)
        return path

    @classmethod
    def keys_of(cls, path: Path) -> np.ndarray | None:
        """All the keys of a file that may be damaged, or None if they cannot be trusted."""
        try:
            return cls(path).keys
        except DamagedStore:
            return None

    @classmethod
    def inspect(cls, path: Path) -> tuple[str | None, None]:
        """What is wrong with a file, if anything. Nothing is salvaged: tags are made again from the embeddings."""
        try:
            parquet.read(path, COLUMNS)
        except DamagedStore:
            return "it is not readable Parquet, or fails its checksums", None
        return None, None
