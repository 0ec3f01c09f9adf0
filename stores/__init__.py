"""The on-disk format and its readers. Nothing here imports torch or DALI."""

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
