"""Filling a pooled set, such as `resnet50-mean`, from the stored maps of `resnet50`, with no image read.

The caller of any function that writes must hold the store's lock.
"""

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


def maps_of(name: str) -> str:
    """The set that a pooled set is the mean of. For any other set, its own name."""
    return name.removesuffix(MEAN)


def fill(store: FeatureStore, specs: dict[str, Spec]) -> int:
    """Give each pooled set among `specs` a row for every stored map. Returns the number of new rows."""
    new_rows = 0
    for name, spec in specs.items():
        if spec.mean_over and maps_of(name) in store.recipes:
            weights_hash = store.recipes[maps_of(name)].get("weights_hash")
            manifest.register(store.root, name, replace(spec, weights_hash=weights_hash).recipe())
            new_rows += _fill_set(store, name)
    return new_rows


def fill_all_stored(store: FeatureStore) -> None:
    """Give each pooled set that the store has a row for every stored map."""
    for name, recipe in list(store.recipes.items()):
        if "mean_over" in recipe and maps_of(name) in store.recipes:
            _fill_set(store, name)


def count_rows_to_fill(store: FeatureStore, name: str) -> int:
    """How many rows `fill` would add to this set."""
    maps = maps_of(name)
    if maps == name or maps not in store.recipes:
        return 0
    if name not in store.recipes:
        return len(store.arrays(maps))
    return sum(len(keys) for keys in store.feature_set(name).lacking(store.arrays(maps)))


def has_or_can_fill(store: FeatureStore, name: str, hashes: Hashes) -> np.ndarray:
    """Which of these pictures need not be read for this set, because it has them or has them as maps."""
    found = np.zeros(len(hashes), bool)
    for source in {name, maps_of(name)} & store.recipes.keys():
        found |= store.feature_set(source).has(hashes)
    return found


def require_same_networks(stores: list[FeatureStore]) -> None:
    """Refuse a merge if a pooled set in one store comes from another network than the maps in another store."""
    for store, other in permutations(stores, 2):
        for name, recipe in store.recipes.items():
            maps = maps_of(name)
            if "mean_over" not in recipe or maps not in other.recipes:
                continue
            ours = network_of(recipe)
            theirs = network_of(other.recipes[maps])
            if differing := list(manifest.differences(ours, theirs)):
                field = differing[0]
                raise InputError(
                    f"Nothing was merged, as {name} has {field} = {ours.get(field)!r} in {store.root}, and "
                    f"{maps} has {theirs.get(field)!r} in {other.root}. Extract one of them again, so that "
                    "they agree."
                )


def _fill_set(store: FeatureStore, name: str) -> int:
    new_rows = write_means(store, name, hashes_to_fill(store, name))
    if new_rows:
        _add_set_to_catalog(store, name)
    return new_rows


def hashes_to_fill(store: FeatureStore, name: str) -> Iterator[Hashes]:
    """The hashes that have a map and no row in this pooled set, about a shard's worth at a time."""
    means = store.feature_set(name)
    for keys in means.lacking(store.arrays(maps_of(name))):
        yield from np.split(keys, range(SHARD_ROWS, len(keys), SHARD_ROWS))
        means.save_index()


def write_means(store: FeatureStore, name: str, batches: Iterable[Hashes]) -> int:
    """Write a shard of the pooled set for each batch of hashes. Returns the number of rows."""
    count = 0
    with tqdm(desc=name, unit=" images", delay=2, disable=None) as progress:
        for hashes in batches:
            write_shard(store.root / name, hashes, _means(store, maps_of(name), hashes))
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


def _add_set_to_catalog(store: FeatureStore, name: str) -> None:
    """Add the set to its pictures' `features` column, from which other commands notice if the set goes missing."""
    writer = CatalogWriter(store.root)
    for part in list(writer.parts):
        rows = writer.read(part, ["content_hash", "features"])
        features = rows["features"]
        names_only_maps = catalog.promises(features, maps_of(name)) & ~catalog.promises(features, name)
        if not names_only_maps.any():
            continue
        was_filled = np.zeros(len(rows), bool)
        was_filled[names_only_maps] = store.feature_set(name).has(as_keys(rows["content_hash"].filter(names_only_maps)))

        # The column has few distinct values, so each is extended once.
        old_values = features.filter(was_filled).unique()
        new_values = [",".join(sorted([*value.split(","), name])) for value in old_values.to_pylist()]
        extended = pa.array(new_values, pa.string()).take(pc.index_in(features, old_values))
        features = pc.if_else(was_filled, extended, features)
        writer.replace(part, catalog.with_column(writer.read(part), "features", features))
    writer.commit()
