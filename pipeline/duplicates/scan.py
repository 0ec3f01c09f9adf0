"""Passes over all of a store's embeddings, for commands that cannot wait for an index."""

from collections.abc import Iterator, Sequence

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


def has_embeddings(store: FeatureStore) -> bool:
    return store.recipes.get(manifest.EMBEDDING, {}).get("shape") == [len(whitening.matrix())]


def stored_keys(store: FeatureStore, most: int | None = None) -> np.ndarray:
    """The content hash of every embedding, once each. With `most`, the lowest ones, which are a random choice."""
    embeddings = store.arrays(manifest.EMBEDDING)
    removed = removals.read(store.root)  # an interrupted `remove` leaves rows behind

    def collect(_: object) -> np.ndarray:
        found: list[np.ndarray] = []
        for shards in batched(embeddings.distinct(), lambda pair: len(pair[1]), KEYS_AT_ONCE):
            keys = join([shard.keys[used] for shard, used in shards])
            found.append(keys[~removals.among(keys, removed)])
            if most is not None and len(keys := join(found)) > most:
                found = [keys[np.sort(np.argpartition(keys, most)[:most])]]
        return join(found)

    return embeddings.retrying(collect)


def close_to(store: FeatureStore, embeddings: np.ndarray) -> dict[str, int]:
    """The stored images that are near-duplicates of any embedding, closest first, each with the number of its best."""
    with threadpool_limits(1):  # on such small blocks, Faiss's threads and numpy's only wait for each other
        return store.arrays(manifest.EMBEDDING).retrying(lambda _: _close_to(store, embeddings))


def _close_to(store: FeatureStore, embeddings: np.ndarray) -> dict[str, int]:
    queries = whitening.whiten(embeddings)
    # Whitening every row would take ten times as long. These products are the cosines times a row's whitened length.
    unwhitened = whitening.matrix() @ queries.T
    hits: list[tuple[float, str, int]] = []
    for keys, rows in _blocks(store):
        likely = (rows @ unwhitened).max(axis=1) >= whitening.THRESHOLD * whitening.SHORTEST
        if likely.any():
            cosines = whitening.whiten(rows[likely]) @ queries.T
            close = cosines.max(axis=1) >= whitening.THRESHOLD
            cosines, names = cosines[close], keys[likely][close].astype(str).tolist()
            hits += zip(cosines.max(axis=1).tolist(), names, cosines.argmax(axis=1).tolist(), strict=True)
    removed = removals.read(store.root)
    return {key: query for _, key, query in sorted(hits, reverse=True) if key not in removed}


def near_duplicates(store: FeatureStore, hashes: Sequence[str]) -> tuple[dict[str, list[str]], int]:
    """For `remove`: the paths of other images that look like these, and how many of these could not be compared."""
    if not has_embeddings(store):
        return {}, len(hashes)
    embeddings = store.arrays(manifest.EMBEDDING)
    keys = as_keys(hashes)
    keys = keys[embeddings.has(keys)][: MOST_PAIRS // max(1, len(embeddings))]
    if not len(keys):
        return {}, len(hashes)
    try:
        queries = embeddings.select(keys).read()
    except DamagedStore:  # which must not stand in the way of a deletion request
        return {}, len(hashes)
    named = set(hashes)
    others = [key for key in close_to(store, queries) if key not in named]
    matches = store.matches(others) if others else []
    paths = [[match.path for match in found if match.source] for found in matches]
    return dict(zip(others, paths, strict=True)), len(hashes) - len(keys)


def _blocks(store: FeatureStore) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Keys with their float32 embeddings. Checksums are skipped, as in `search`."""
    embeddings = store.arrays(manifest.EMBEDDING)
    widen = faiss.ScalarQuantizer(len(whitening.matrix()), faiss.ScalarQuantizer.QT_fp16).decode  # numpy's is slow
    for shard, used in embeddings.distinct():
        keys = shard.keys[used]
        rows = shard.map().features
        rows = rows if used.all() else rows[used]
        for start in range(0, len(keys), BLOCK):
            yield keys[start : start + BLOCK], widen(rows[start : start + BLOCK].view(np.uint8))
