"""Erasing images from a store, for deletion requests."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, removals
from stores.compact import rewrite
from stores.errors import InputError
from stores.files import StrPath
from stores.keys import KeyIndex, as_keys
from stores.names import full_path
from stores.references import HASH
from stores.store import FeatureStore


def remove(images: Sequence[StrPath], store: StrPath = "store") -> int:
    """Erase all that these files hold or once held, under every name it has. Returns how many contents."""
    with manifest.writing(store):
        reader = FeatureStore(store)
        hashes = _contents(reader, list(map(str, images)))
        for name in reader.recipes:
            if damage := reader.feature_set(name).damage:  # it could hold a row that cannot be seen
                raise damage[0]
        removals.add(reader.root, hashes)
        erase_removed(reader)
    return len(hashes)


def _contents(store: FeatureStore, images: list[str]) -> set[str]:
    table = store.catalog(["source", "path", "earlier"])
    overwritten = table.filter(pc.is_valid(table["earlier"])).to_pylist()
    earlier = {full_path(row["source"], row["path"]): row["earlier"].split(",") for row in overwritten}
    hashes = set()
    for image, match in zip(images, store.resolve(images), strict=True):
        if HASH.fullmatch(image) and (match is None or match.content_hash == image):
            held = any(store.feature_set(name).index.has([image])[0] for name in store.recipes)
            found = [image] if match or held or image in removals.read(store.root) else []
        else:
            found = [*filter(None, [match.content_hash]), *earlier.get(match.path, [])] if match else []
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
