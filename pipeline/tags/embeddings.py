"""Checks that a store has all its embeddings, before a command works from them."""

from stores import FeatureStore, catalog, manifest, removals
from stores.catalog.reader import Catalog
from stores.errors import MissingRow
from stores.keys import as_keys


def require_embeddings(store: FeatureStore) -> None:
    """Refuse a store that lacks an embedding which its catalog lists as stored."""
    embeddings = store.arrays(manifest.EMBEDDING)
    if damage := embeddings.damage:
        raise damage[0]

    def check(current: Catalog) -> None:
        for batch in current.batches():
            rows = current.table(["content_hash", "features"], batch)
            has_embedding = catalog.names_set(rows["features"], manifest.EMBEDDING)
            keys = as_keys(rows["content_hash"].filter(has_embedding))
            missing = keys[~embeddings.has(keys)]
            was_removed = removals.among(missing, removals.read(store.root))
            if not was_removed.all():
                raise MissingRow(
                    f"{embeddings.folder} lacks the embeddings of some stored images. If its disk is not mounted, "
                    "mount it. Otherwise run `pool5 verify --repair`, then `pool5 extract`."
                )

    store.current_catalog().retrying(check)
