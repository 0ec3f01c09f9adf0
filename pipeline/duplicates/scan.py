"""Finds the near-duplicates of a few images in one pass over all embeddings, which is quicker than an index."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from pipeline.duplicates import whitening
from stores import DamagedStore, FeatureStore, manifest, removals
from stores.batches import batched
from stores.keys import as_keys, join
from stores.sets import KEYS_AT_ONCE

BLOCK = 512  # rows whose float32 form stays in the CPU's cache
MOST_PAIRS = 2_000_000_000  # that `remove` compares, which takes about half a minute on one core


class _Hit(NamedTuple):
    """A stored image that is within the threshold of a query."""

    cosine: float
    content_hash: str
    query: int  # the number of the closest one


def has_embeddings(store: FeatureStore) -> bool:
    recipe = store.recipes.get(manifest.EMBEDDING, {})
    return recipe.get("shape") == [whitening.width()]


def stored_keys(store: FeatureStore, most: int | None = None) -> np.ndarray:
    """The content hash of every embedding, once each. With `most`, only the lowest, which are a random sample."""
    embeddings = store.arrays(manifest.EMBEDDING)
    removed = removals.read(store.root)  # an interrupted `remove` leaves rows behind

    def collect(_: object) -> np.ndarray:
        parts: list[np.ndarray] = []
        shard_keys = (shard.keys[is_used] for shard, is_used in embeddings.distinct())
        for batch in batched(shard_keys, len, KEYS_AT_ONCE):
            keys = join(batch)
            parts.append(keys[~removals.among(keys, removed)])
            if most is not None:
                parts = [_lowest(join(parts), most)]
        return join(parts)

    return embeddings.retrying(collect)


def _lowest(keys: np.ndarray, count: int) -> np.ndarray:
    """The lowest keys, in the order that they have."""
    if len(keys) <= count:
        return keys
    positions = np.argpartition(keys, count)[:count]
    return keys[np.sort(positions)]


def near_duplicates(store: FeatureStore, hashes: Sequence[str]) -> tuple[dict[str, list[str]], int]:
    """For `remove`: the paths of other images that look like these, and how many of these could not be compared."""
    if not has_embeddings(store):
        return {}, len(hashes)
    embeddings = store.arrays(manifest.EMBEDDING)
    keys = as_keys(hashes)
    most_queries = MOST_PAIRS // max(1, len(embeddings))
    compared = keys[embeddings.has(keys)][:most_queries]
    if not len(compared):
        return {}, len(hashes)
    try:
        queries = embeddings.select(compared).read()
    except DamagedStore:  # which must not stand in the way of a deletion request
        return {}, len(hashes)

    given = set(hashes)
    others = [content_hash for content_hash in close_to(store, queries) if content_hash not in given]
    paths = {}
    if others:
        for content_hash, matches in zip(others, store.matches(others), strict=True):
            paths[content_hash] = [match.path for match in matches if match.source]
    return paths, len(hashes) - len(compared)


def close_to(store: FeatureStore, embeddings: np.ndarray) -> dict[str, int]:
    """The content hashes of these embeddings' near-duplicates, closest first, each with its closest one's number."""
    queries = whitening.whiten(embeddings)
    with threadpool_limits(1):  # on such small blocks, Faiss's threads and numpy's only wait for each other
        hits = store.arrays(manifest.EMBEDDING).retrying(lambda _: list(_hits(store, queries)))
    removed = removals.read(store.root)
    return {hit.content_hash: hit.query for hit in sorted(hits, reverse=True) if hit.content_hash not in removed}


def _hits(store: FeatureStore, queries: np.ndarray) -> Iterator[_Hit]:
    # Whitening every row would take ten times as long, so the matrix is applied to the queries instead. A row's
    # product with one of those is its cosine times its length after the matrix, which rules most rows out.
    quick_queries = whitening.matrix() @ queries.T
    least_product = whitening.THRESHOLD * whitening.SHORTEST_LENGTH
    for keys, rows in _blocks(store):
        is_possible = (rows @ quick_queries).max(axis=1) >= least_product
        if not is_possible.any():
            continue
        cosines = whitening.whiten(rows[is_possible]) @ queries.T
        best_cosines = cosines.max(axis=1)
        is_close = best_cosines >= whitening.THRESHOLD
        hashes = keys[is_possible][is_close].astype(str)
        best_queries = cosines[is_close].argmax(axis=1)
        yield from map(_Hit, best_cosines[is_close].tolist(), hashes.tolist(), best_queries.tolist())


def _blocks(store: FeatureStore) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield keys with their float32 embeddings. Checksums are skipped, as in `search`."""
    to_float32 = faiss.ScalarQuantizer(whitening.width(), faiss.ScalarQuantizer.QT_fp16).decode  # numpy's is slow
    for shard, is_used in store.arrays(manifest.EMBEDDING).distinct():
        keys = shard.keys[is_used]
        rows = shard.map().features
        if not is_used.all():
            rows = rows[is_used]
        for start in range(0, len(keys), BLOCK):
            block = slice(start, start + BLOCK)
            yield keys[block], to_float32(rows[block].view(np.uint8))
