"""The largest clusters of near-duplicates, found without clustering the whole of a large store."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from pipeline.duplicates.clustering import clusters
from pipeline.duplicates.index import Index
from pipeline.duplicates.scan import close_to, has_embeddings, stored_keys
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
class LargestClusters:
    """The largest clusters, and the size of the sample that they were found in, if it was not the whole store."""

    clusters: list[Cluster]
    sample: int | None


def largest_clusters(store: FeatureStore, rows_of: Callable[[list[str]], pa.Table]) -> LargestClusters | None:
    """None for a store without embeddings. `rows_of` gives the catalog rows of some contents, with their `depth`."""
    if not has_embeddings(store):
        return None
    keys = stored_keys(store, most=SAMPLE + 1)
    sampled = len(keys) > SAMPLE
    keys = keys[:SAMPLE]
    found = clusters(Index(store, keys), THRESHOLD)[: 2 * CLUSTERS]  # the order in a sample is only roughly right
    members = [keys[rows].astype(str).tolist() for rows in found]
    if sampled and members:
        members = _in_whole_store(store, members)
    members = sorted(members, key=len, reverse=True)[:CLUSTERS]
    return LargestClusters([_cluster(hashes, rows_of(hashes)) for hashes in members], SAMPLE if sampled else None)


def _in_whole_store(store: FeatureStore, members: list[list[str]]) -> list[list[str]]:
    """The sample's clusters, each with the images from outside the sample that are close to its first members."""
    cluster_in_sample = {key: number for number, hashes in enumerate(members) for key in hashes}
    queries = [key for hashes in members for key in hashes[:QUERIES]]
    embeddings = store.select(manifest.EMBEDDING, queries).read()
    cluster_of = {key: cluster_in_sample[queries[query]] for key, query in close_to(store, embeddings).items()}
    whole: list[list[str]] = [[] for _ in members]
    for key, number in (cluster_of | cluster_in_sample).items():
        whole[number].append(key)
    return whole


def _cluster(hashes: list[str], rows: pa.Table) -> Cluster:
    quickest_to_read = rows.sort_by("depth")["content_hash"].unique()
    return Cluster(len(hashes), len(rows), quickest_to_read[:SHOWN].to_pylist())
