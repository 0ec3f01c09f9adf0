"""Filling a store's pooled sets from its maps, with no image read."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from pipeline.networks.spec import MEAN, Spec
from stores import FeatureStore, manifest
from stores.keys import Hashes
from stores.shards import write_shard

SHARD_ROWS = 8192
READ_BYTES = 32 << 20  # of maps at a time


def fill(store: FeatureStore, specs: dict[str, Spec]) -> int:
    """Give each pooled set of a run every row that its map has, and count the new rows. The caller holds the lock."""
    count = 0
    for name, spec in specs.items():
        maps = name.removesuffix(MEAN)
        if spec.mean_over and maps in store.recipes:
            recipe = replace(spec, weights_hash=store.recipes[maps].get("weights_hash")).recipe()
            manifest.register(store.root, name, recipe)
            count += pool(store, name, lacking(store, name))
    return count


def lacking(store: FeatureStore, name: str) -> Iterator[Hashes]:
    """The hashes that have a map and no row in this pooled set, about a shard's worth at a time."""
    means = store.feature_set(name)
    for keys in means.lacking(store.arrays(name.removesuffix(MEAN))):
        yield from np.split(keys, range(SHARD_ROWS, len(keys), SHARD_ROWS))
        means.save_index()


def pool(store: FeatureStore, name: str, batches: Iterable[Hashes]) -> int:
    """Write a shard of the pooled set for each batch of hashes. Returns the number of rows."""
    count = 0
    with tqdm(desc=name, unit=" images", delay=2, disable=None) as progress:
        for hashes in batches:
            write_shard(store.root / name, hashes, _means(store, name.removesuffix(MEAN), hashes))
            count += len(hashes)
            progress.update(len(hashes))
    return count


def _means(store: FeatureStore, name: str, hashes: Hashes) -> np.ndarray:
    import torch  # only now, so that a run with nothing to do is spared it

    from pipeline.networks.backbone import region_means

    maps = store.arrays(name).select(hashes)
    step = max(1, READ_BYTES // (math.prod(maps.shape) * maps.dtype.itemsize))
    buffer = np.empty((step, *maps.shape), maps.dtype)
    means = np.empty((len(maps), maps.shape[-1]), np.float16)
    for start in range(0, len(maps), step):
        rows = np.arange(start, min(start + step, len(maps)))
        scales = None if maps.scales is None else torch.from_numpy(maps.scales[rows])
        means[rows] = region_means(torch.from_numpy(maps.gather(rows, buffer)), scales).numpy()
    return means
