"""Every set that a catalog row names must hold its content. Repair marks rows as lost, or as found again."""

from collections import Counter
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, removals
from stores.catalog.reader import Catalog
from stores.catalog.writer import CatalogWriter
from stores.keys import as_keys
from stores.store import FeatureStore

COLUMNS = ["path", "content_hash", "reason", "features"]


class Promises:
    """The outcome of one pass over the catalog. Given a writer, it also corrects the rows."""

    def __init__(self, store: FeatureStore, now: Catalog, tags_too: bool = True) -> None:
        self._store, self._catalog = store, now
        self._arrays = sorted(name for name, recipe in store.recipes.items() if recipe["kind"] == "array")
        self._names = list(store.recipes) if tags_too else self._arrays
        self._lacking = Counter[str]()  # by feature set
        self._examples: dict[str, str] = {}
        self.found_again = 0  # rows that are marked as lost, and have features
        for batch in now.batches():
            self._check(batch)

    @property
    def problems(self) -> list[str]:
        return [
            f"{self._store.root / name}: no row for {count:,} stored files, such as {self._examples[name]}"
            for name, count in self._lacking.items()
        ]

    def _check(self, batch: list[str]) -> None:
        store = self._store
        table = self._catalog.table(COLUMNS, batch)
        is_lost = catalog.has_reason(table, catalog.LOST).to_numpy()
        rows = np.flatnonzero(is_lost | pc.is_valid(table["features"]).to_numpy())
        keys = as_keys(table["content_hash"].take(rows))
        wanted = ~removals.among(keys, removals.read(store.root))  # a `remove` may be at work
        rows, keys = rows[wanted], keys[wanted]
        features = table["features"].take(rows)
        if unknown := catalog.promised_sets(features) - store.recipes.keys():
            raise manifest.beyond_use(store.root, f"has lost the feature set {unknown.pop()}")

        held = {name: store.feature_set(name).has(keys) for name in self._names}
        wrong = np.zeros(len(rows), bool)
        for name in self._names:
            origin = name if name in self._arrays else manifest.EMBEDDING  # tags are made again from the embeddings
            if (lacking := catalog.promises(features, origin) & ~held[name]).any():
                paths = self._catalog.table(["path"], batch)["path"]  # again, which fails if `forget` has dropped them
                self._lacking[name] += int(lacking.sum())
                self._examples.setdefault(name, paths[rows[lacking][0]].as_py())
                wrong |= lacking & (name in self._arrays)
        patterns = np.array([held[name] for name in self._arrays], bool).reshape(len(self._arrays), len(rows)).T
        back = is_lost[rows] & patterns.any(axis=1)
        self.found_again += int(back.sum())
        if isinstance(self._catalog, CatalogWriter) and (wrong := wrong | back).any():
            corrected = self._corrected(self._catalog.table(of_parts=batch), rows[wrong], patterns[wrong])
            for name in batch:
                self._catalog.drop(name)
            self._catalog.add(corrected)

    def _corrected(self, table: pa.Table, rows: np.ndarray, patterns: np.ndarray) -> pa.Table:
        """`patterns` says which array sets hold the content of each of these rows."""
        is_lost = catalog.has_reason(table, catalog.LOST).to_numpy()
        for pattern in np.unique(patterns, axis=0):
            mask = np.zeros(len(table), bool)
            mask[rows[(patterns == pattern).all(axis=1)]] = True
            if left := ",".join(compress(self._arrays, pattern)):
                table = catalog.with_values(table, mask & is_lost, status=catalog.STORED, reason=None, retry=False)
            else:
                table = catalog.with_values(table, mask, status=catalog.SET_ASIDE, reason=catalog.LOST, retry=True)
            table = catalog.with_values(table, mask, features=left or None)
        return table
