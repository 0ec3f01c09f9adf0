"""Erasing images from a store, for deletion requests."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, removals
from stores.compact import rewrite
from stores.errors import InputError
from stores.files import StrPath
from stores.keys import KeyIndex, as_keys
from stores.references import HASH
from stores.store import FeatureStore


def remove(images: Sequence[StrPath], store: StrPath = "store") -> int:
    """Erase these images' features, tags and embeddings under every name they have. Returns how many contents."""
    with manifest.writing(Path(store)):
        reader = FeatureStore(store)
        hashes = {
            _hash_of(reader, str(image), match) for image, match in zip(images, reader.resolve(images), strict=True)
        }
        for name in reader.recipes:
            if damage := reader.feature_set(name).damage:  # it could hold a row that cannot be seen
                raise damage[0]
        removals.add(reader.root, hashes)
        erase_removed(reader)
    return len(hashes)


def _hash_of(store: FeatureStore, image: str, match: tuple | None) -> str:
    if match is not None and match[0] is not None:
        return match[0]
    if match is None and HASH.fullmatch(image):
        if any(store.feature_set(name).index.has([image])[0] for name in store.recipes):
            return image
        if image in removals.read(store.root):
            return image
    raise InputError(f"{image!r} is not an image in the store {store.root}. Nothing was removed.")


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
