"""The check that commands make before they work from all of a store's embeddings."""

from stores import FeatureStore, catalog, manifest, removals
from stores.catalog.reader import Catalog
from stores.errors import Absent
from stores.keys import as_keys


def require_embeddings(store: FeatureStore) -> None:
    """Refuse a store that has lost an embedding which its catalog promises."""
    embeddings = store.arrays(manifest.EMBEDDING)
    if damage := embeddings.damage:
        raise damage[0]

    def check(now: Catalog) -> None:
        for batch in now.batches():
            rows = now.table(["content_hash", "features"], batch)
            keys = as_keys(rows["content_hash"].filter(catalog.promises(rows["features"], manifest.EMBEDDING)))
            lost = keys[~embeddings.has(keys)]
            if not removals.among(lost, removals.read(store.root)).all():
                raise Absent(
                    f"{embeddings.folder} lacks the embeddings of some stored images. If its disk is not mounted, "
                    "mount it. Otherwise run `pool5 verify --repair`, then `pool5 extract`."
                )

    store.current_catalog().retrying(check)
