"""Filling a store's pooled sets from its maps, with no image read."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from pipeline.networks.spec import MEAN, Spec, network_of
from stores import FeatureStore, InputError, catalog, manifest
from stores.catalog.writer import CatalogWriter
from stores.keys import Hashes, as_keys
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
            count += _fill(store, name)
    return count


def fill_stored(store: FeatureStore) -> None:
    """The same for all the pooled sets that the store has."""
    for name, recipe in list(store.recipes.items()):
        if "mean_over" in recipe and name.removesuffix(MEAN) in store.recipes:
            _fill(store, name)


def _fill(store: FeatureStore, name: str) -> int:
    if count := pool(store, name, lacking(store, name)):
        _add_to_catalog(store, name)
    return count


def _add_to_catalog(store: FeatureStore, name: str) -> None:
    """Name the pooled set in the rows of its pictures, which is how the other commands notice that it has gone."""
    writer = CatalogWriter(store.root)
    for part in list(writer.parts):
        rows = writer.read(part, ["content_hash", "features"])
        features = rows["features"]
        is_new = catalog.promises(features, name.removesuffix(MEAN)) & ~catalog.promises(features, name)
        if is_new.any():
            is_new[is_new] = store.feature_set(name).has(as_keys(rows["content_hash"].filter(is_new)))
            before = features.filter(is_new).unique()
            after = pa.array([",".join(sorted([*names.split(","), name])) for names in before.to_pylist()], pa.string())
            features = pc.if_else(is_new, after.take(pc.index_in(features, before)), features)
            writer.replace(part, catalog.with_column(writer.read(part), "features", features))
    writer.commit()


def rows_to_fill(store: FeatureStore, name: str) -> int:
    """What `fill` would add to this set. It only reads."""
    maps = name.removesuffix(MEAN)
    if maps == name or maps not in store.recipes:
        return 0
    if name not in store.recipes:
        return len(store.arrays(maps))
    return sum(map(len, store.feature_set(name).lacking(store.arrays(maps))))


def held_once_filled(store: FeatureStore, name: str, hashes: Hashes) -> np.ndarray:
    """Which of these contents an array set needs no picture for: it has them, or its map has."""
    held = np.zeros(len(hashes), bool)
    for other in {name, name.removesuffix(MEAN)} & store.recipes.keys():
        held |= store.feature_set(other).has(hashes)
    return held


def require_same_networks(stores: list[FeatureStore]) -> None:
    """Before a merge: a pooled set in one store must be the mean of the set of that name in any other."""
    for store, other in permutations(stores, 2):
        for name, recipe in store.recipes.items():
            maps = name.removesuffix(MEAN)
            if "mean_over" in recipe and maps in other.recipes:
                ours, theirs = network_of(recipe), network_of(other.recipes[maps])
                for field in manifest.differences(ours, theirs):
                    raise InputError(
                        f"Nothing was merged, as {name} has {field} = {ours.get(field)!r} in {store.root}, and "
                        f"{maps} has {theirs.get(field)!r} in {other.root}. Extract one of them again, so that "
                        "they agree."
                    )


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
