"""Features that no catalog row names, as a killed run or a lost catalog leaves them."""

import shutil

import numpy as np

from stores import journal, removals
from stores.catalog.reader import Catalog
from stores.keys import KeyIndex, as_keys, join
from stores.sets import FeatureSet
from stores.store import FeatureStore


def unnamed(store: FeatureStore, catalog: Catalog) -> np.ndarray:
    """The keys in any feature set that no path holds or once held, each once. It reads every shard's keys."""

    def of_set(feature_set: FeatureSet) -> np.ndarray:
        return feature_set.retrying(lambda _: join([keys[~catalog.names(keys)] for keys in feature_set.key_batches()]))

    sets = {held.refresh().fingerprint: held for held in map(store.feature_set, store.recipes)}  # most are alike
    keys = np.unique(join(list(map(of_set, sets.values()))))
    keys = keys[~removals.among(keys, removals.read(store.root))]
    for _, notes in journal.read(journal.files(store.root, journal.FORGOTTEN)) if len(keys) else ():
        keys = keys[~KeyIndex(as_keys(notes["content_hash"])).has(keys)]
    return keys


def drop_spent_journal(store: FeatureStore) -> None:
    """Forget interrupted runs once all their features have rows. The caller holds the store's lock."""
    folder = store.root / journal.FOLDER
    if not folder.exists() or not all(len(store.feature_set(name)) for name in store.recipes):
        return  # a feature folder may be unmounted
    if not len(unnamed(store, store.current_catalog())):
        shutil.rmtree(folder)
