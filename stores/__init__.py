"""The on-disk format and its readers. Nothing here imports torch or DALI. Start with `store.FeatureStore`.

reading          store, references (from an image's name to its catalog rows), selection (rows for training)
feature sets     sets, shard_folder, shards and hdf5 (arrays), tags
small records    manifest (store.json and the writer's lock), runs, removals, journal
folders          catalog/ (the files seen), index/ (lookups by key), tables/ (posts), upkeep/ (the commands)
users' files     lists (of names), pointers (of Git LFS and DVC), hub (pretrained models)
helpers          errors, files, parquet, keys (content hashes), names (paths as text), batches, logs
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stores.errors import AmbiguousReference, Busy, DamagedStore, InputError, Pool5Error

if TYPE_CHECKING:
    from stores.store import FeatureStore
    from stores.tags import Tag

__all__ = ["AmbiguousReference", "Busy", "DamagedStore", "FeatureStore", "InputError", "Pool5Error", "Tag"]
_LAZY = {"FeatureStore": "stores.store", "Tag": "stores.tags"}  # so that `pool5 --help` needs no numpy


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
