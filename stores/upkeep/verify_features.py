"""Checks that every feature set which a catalog row names holds that row's content."""

from collections import Counter
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, removals
from stores.catalog.reader import Catalog
from stores.catalog.writer import CatalogWriter
from stores.keys import as_keys
from stores.store import FeatureStore


class FeatureFindings(NamedTuple):
    """What `check` found."""

    problems: list[str]
    found_again: int  # rows that are marked as lost, and have features


def check(store: FeatureStore, snapshot: Catalog, tags_too: bool = True) -> FeatureFindings:
    """Go over the whole catalog. Given a CatalogWriter, also mark rows as lost, or as stored again."""
    arrays = sorted(name for name, recipe in store.recipes.items() if recipe["kind"] == "array")
    names = list(store.recipes) if tags_too else arrays
    missing_rows = Counter[str]()  # by feature set
    examples: dict[str, str] = {}
    found_again = 0
    for batch in snapshot.batches():
        rows, keys = _rows_to_check(store, snapshot, batch)
        has_key = {name: store.feature_set(name).has(keys) for name in names}

        is_wrong = np.zeros(len(rows), bool)
        for name in names:
            named_as = name if name in arrays else manifest.EMBEDDING  # a row does not name its tag sets
            is_missing = catalog.promises(rows["features"], named_as) & ~has_key[name]
            if is_missing.any():
                # The parts are read again, which fails if `forget` has just dropped them with their features.
                paths = snapshot.table(["path"], batch)["path"]
                examples.setdefault(name, paths[rows["number"].filter(is_missing)[0].as_py()].as_py())
                missing_rows[name] += int(is_missing.sum())
                if name in arrays:  # tags are made again from the embeddings
                    is_wrong |= is_missing

        in_array_set = np.array([has_key[name] for name in arrays], bool).reshape(len(arrays), len(rows)).T
        is_found_again = catalog.has_reason(rows, catalog.LOST).to_numpy() & in_array_set.any(axis=1)
        found_again += int(is_found_again.sum())
        is_wrong |= is_found_again
        if isinstance(snapshot, CatalogWriter) and is_wrong.any():
            _correct(snapshot, batch, rows["number"].to_numpy()[is_wrong], arrays, in_array_set[is_wrong])

    problems = [
        f"{store.root / name}: no row for {count:,} stored files, such as {examples[name]}"
        for name, count in missing_rows.items()
    ]
    return FeatureFindings(problems, found_again)


def _rows_to_check(store: FeatureStore, snapshot: Catalog, batch: list[str]) -> tuple[pa.Table, np.ndarray]:
    """The rows of these parts that name features or are marked as lost, each with its `number`, and their keys."""
    rows = snapshot.table(["content_hash", "reason", "features"], batch)
    rows = rows.append_column("number", pa.array(np.arange(len(rows))))
    rows = rows.filter(pc.or_(catalog.has_reason(rows, catalog.LOST), pc.is_valid(rows["features"])))
    keys = as_keys(rows["content_hash"])
    is_wanted = ~removals.among(keys, removals.read(store.root))  # a `remove` may be at work
    rows = rows.filter(is_wanted)
    if unknown := catalog.promised_sets(rows["features"]) - store.recipes.keys():
        raise manifest.damage_error(store.root, f"has lost the feature set {unknown.pop()}")
    return rows, keys[is_wanted]


def _correct(
    writer: CatalogWriter, batch: list[str], numbers: np.ndarray, arrays: list[str], in_array_set: np.ndarray
) -> None:
    """Write these parts again. `in_array_set[i, j]` says whether `arrays[j]` holds the content of row `numbers[i]`."""
    rows = writer.table(of_parts=batch)
    is_lost = catalog.has_reason(rows, catalog.LOST).to_numpy()
    for combination in np.unique(in_array_set, axis=0):
        mask = np.zeros(len(rows), bool)
        mask[numbers] = (in_array_set == combination).all(axis=1)
        features = ",".join(compress(arrays, combination))
        if features:
            rows = catalog.with_values(rows, mask & is_lost, status=catalog.STORED, reason=None, retry=False)
        else:
            rows = catalog.with_values(rows, mask, status=catalog.SET_ASIDE, reason=catalog.LOST, retry=True)
        rows = catalog.with_values(rows, mask, features=features or None)
    for name in batch:
        writer.drop(name)
    writer.add(rows)
