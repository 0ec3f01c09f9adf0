"""The contents of the `store` fixture, and ways to change or damage a store."""

import numpy as np
import pyarrow as pa

from stores import catalog
from stores.keys import content_hash
from stores.shards import write_shard
from tests.builders import put_rows

PATHS = [f"day{number % 2}/{number}.jpg" for number in range(12)]
MAPS = np.random.default_rng(0).random((12, 7, 7, 16)).astype(np.float16)
EMBEDDINGS = np.random.default_rng(1).standard_normal((12, 768)).astype(np.float16)


def overwrite(store, source, path, data):
    """Record that a file now holds `data`, as `extract` would. Returns its hash."""
    key = content_hash(data)
    write_shard(store.root / "vgg16", [key], np.ones((1, *store.arrays("vgg16").shape), np.float16))
    row = {"source": source, "path": path, "content_hash": key, "status": "stored", "features": "vgg16"}
    put_rows(store.root, pa.Table.from_pylist([row | {"stamp": 1, "retry": False}], catalog.SCHEMA))
    return key


def flip(path, at):
    """Flip one bit of the byte at this offset."""
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
