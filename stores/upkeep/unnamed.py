"""Finds the unnamed features: those that no catalog row names, as a killed run or a lost catalog leaves them."""

import shutil

import numpy as np

from stores import journal, removals
from stores.catalog.reader import Catalog
from stores.keys import KeyIndex, as_keys, join
from stores.sets import FeatureSet
from stores.store import FeatureStore


def find(store: FeatureStore, snapshot: Catalog) -> np.ndarray:
    """The distinct keys in any feature set that no path holds or once held. It reads every shard's keys."""

    def unnamed_in(feature_set: FeatureSet) -> np.ndarray:
        return feature_set.retrying(
            lambda _: join([keys[~snapshot.is_named(keys)] for keys in feature_set.key_batches()])
        )

    # Most sets have the same keys, and only one of those need be read.
    by_fingerprint = {found.refresh().fingerprint: found for found in map(store.feature_set, store.recipes)}
    keys = np.unique(join([unnamed_in(feature_set) for feature_set in by_fingerprint.values()]))
    keys = keys[~removals.among(keys, removals.read(store.root))]
    if len(keys):
        for _, notes in journal.read(journal.files(store.root, journal.FORGOTTEN)):
            is_forgotten = KeyIndex(as_keys(notes["content_hash"])).has(keys)
            keys = keys[~is_forgotten]
    return keys


def drop_journal_if_all_named(store: FeatureStore) -> None:
    """Delete the notes of interrupted runs once all their features have rows. The caller holds the store's lock."""
    folder = store.root / journal.FOLDER
    if not folder.exists():
        return
    if not all(len(store.feature_set(name)) for name in store.recipes):
        return  # a feature folder may be unmounted
    if not len(find(store, store.current_catalog())):
        shutil.rmtree(folder)
