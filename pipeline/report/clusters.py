"""The largest clusters of near-duplicates, found without clustering the whole of a large store."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.duplicates.clustering import clusters
from pipeline.duplicates.index import Index
from pipeline.duplicates.scan import close_to, stored_keys
from pipeline.duplicates.whitening import THRESHOLD
from stores import FeatureStore, manifest

SAMPLE = 8000  # images that are clustered
CLUSTERS = 6
QUERIES = 4  # members of each cluster in the sample, whose copies are looked for in the whole store
SHOWN = 4  # images of each cluster


@dataclass(frozen=True)
class Cluster:
    """A cluster as the page shows it."""

    images: int
    files: int
    shown: list[str]  # content hashes


@dataclass(frozen=True)
class Largest:
    """The largest clusters, and the size of the sample that they were found in, if it was not the whole store."""

    clusters: list[Cluster]
    sample: int | None


def largest_clusters(store: FeatureStore, stored: pa.Table) -> Largest | None:
    """None for a store without embeddings. `stored` holds catalog rows with their `content_hash` and `depth`."""
    if manifest.EMBEDDING not in store.recipes:
        return None
    keys = stored_keys(store)
    sampled = len(keys) > SAMPLE
    if sampled:
        keys = keys[np.sort(np.random.default_rng(0).choice(len(keys), SAMPLE, replace=False))]
    found = clusters(Index(store, keys), THRESHOLD)[: 2 * CLUSTERS]  # the order in a sample is only roughly right
    members = [keys[rows].astype(str).tolist() for rows in found]
    if sampled and members:
        members = _in_whole_store(store, members)
    members = sorted(members, key=len, reverse=True)[:CLUSTERS]
    return Largest([_cluster(hashes, stored) for hashes in members], SAMPLE if sampled else None)


def _in_whole_store(store: FeatureStore, members: list[list[str]]) -> list[list[str]]:
    queries = [(number, key) for number, hashes in enumerate(members) for key in hashes[:QUERIES]]
    embeddings = store.select(manifest.EMBEDDING, [key for _, key in queries]).read()
    numbers = {key: queries[query][0] for key, query in close_to(store, embeddings).items()}
    numbers |= {key: number for number, hashes in enumerate(members) for key in hashes}
    whole: list[list[str]] = [[] for _ in members]
    for key, number in numbers.items():
        whole[number].append(key)
    return whole


def _cluster(hashes: list[str], stored: pa.Table) -> Cluster:
    rows = stored.select(["content_hash", "depth"])
    rows = rows.filter(pc.is_in(rows["content_hash"], pa.array(hashes, pa.string())))
    quickest_to_read = rows.sort_by("depth")["content_hash"].unique()
    return Cluster(len(hashes), len(rows), quickest_to_read[:SHOWN].to_pylist())
