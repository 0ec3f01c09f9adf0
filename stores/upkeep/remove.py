"""Erasing images from a store, for deletion requests."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, removals
from stores.errors import InputError
from stores.files import StrPath
from stores.keys import KeyIndex, as_keys
from stores.store import FeatureStore
from stores.upkeep.compact import rewrite


def remove(images: Sequence[StrPath], store: StrPath = "store") -> int:
    """Erase all that these files hold or once held, under every name it has. Returns how many contents."""
    with manifest.writing(store):
        reader = FeatureStore(store)
        for name in reader.recipes:
            if damage := reader.feature_set(name).damage:  # it could hold a row that cannot be seen
                raise damage[0]
        hashes = _contents(reader, list(map(str, images)))
        removals.add(reader.root, hashes)
        erase_removed(reader)
    return len(hashes)


def _contents(store: FeatureStore, images: list[str]) -> set[str]:
    hashes = set()
    for image, matches in zip(images, store.matches(images), strict=True):
        found = {match.content_hash for match in matches if match.content_hash}
        if image not in found:  # a path stands for its past too
            found.update(key for match in matches if match.earlier for key in match.earlier.split(","))
        if not found:
            raise InputError(f"{image!r} is not an image in the store {store.root}. Nothing was removed.")
        hashes.update(found)
    return hashes


def erase_removed(store: FeatureStore) -> None:
    """Carry out removed.txt; this also finishes an interrupted `remove`. The caller holds the store's lock."""
    if not (hashes := sorted(removals.read(store.root))):
        return

    def pending(table: pa.Table) -> pa.ChunkedArray:
        listed = pc.is_in(table["content_hash"], pa.array(hashes))
        return pc.and_(listed, pc.not_equal(table["status"], catalog.IGNORED))

    if pc.any(pending(store.catalog(["content_hash", "status"]))).as_py():
        table = store.catalog()
        blank = dict.fromkeys(("features", "width", "height", "format", "progressive"))
        table = catalog.with_values(
            table, pending(table), status=catalog.IGNORED, reason=catalog.REMOVED, retry=False, **blank
        )
        catalog.rewrite(store.root, table)
    removed = KeyIndex(as_keys(hashes))
    for name in store.recipes:
        feature_set = store.feature_set(name)
        if feature_set.index.has(hashes).any():
            rewrite(feature_set, ([(shard, ~removed.has(shard.keys))] for shard in feature_set.shards))
