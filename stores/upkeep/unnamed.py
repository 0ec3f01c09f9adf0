"""Features that no catalog row names, as a killed run or a lost catalog leaves them."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import journal, removals
from stores.keys import KeyIndex, as_keys, join
from stores.store import FeatureStore

COLUMNS = ["content_hash", "earlier"]


def unnamed(store: FeatureStore, table: pa.Table) -> np.ndarray:
    """The keys in any feature set that no path of the catalog `table` holds or once held, each once."""
    earlier = pc.list_flatten(pc.split_pattern(table["earlier"].drop_null(), ","))
    named = KeyIndex(join([as_keys(table["content_hash"].drop_null()), as_keys(earlier)]))
    held = (store.feature_set(name).keys for name in store.recipes)
    keys = np.unique(join([keys[~named.has(keys)] for keys in held]))
    return keys[~removals.among(keys, removals.read(store.root))]


def drop_spent_journal(store: FeatureStore) -> None:
    """Forget interrupted runs once all their features have rows. The caller holds the store's lock."""
    folder = store.root / journal.FOLDER
    if not folder.exists() or not all(store.feature_set(name).shards for name in store.recipes):
        return  # a feature folder may be unmounted
    if not len(unnamed(store, store.catalog(COLUMNS))):
        shutil.rmtree(folder)
