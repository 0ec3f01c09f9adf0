import numpy as np
import pyarrow as pa

from stores import catalog
from stores.keys import content_hash
from stores.shards import write_shard
from tests.builders import put_rows


def overwrite(store, source, path, data):
    """Record that a file now holds `data`, as `extract` would. Returns its hash."""
    key = content_hash(data)
    write_shard(store.root / "vgg16", [key], np.ones((1, *store.arrays("vgg16").shape), np.float16))
    row = {"source": source, "path": path, "content_hash": key, "status": "stored", "features": "vgg16"}
    put_rows(store.root, pa.Table.from_pylist([row | {"stamp": 1, "retry": False}], catalog.SCHEMA))
    return key
