"""Times `search` over a synthetic store, from opening it to the named hits, with the text already encoded.

python -m benchmarks.search /tmp/search-store [--images 1000000]
"""

import statistics
import time
from pathlib import Path

import click
import numpy as np

from pipeline.search import nearest
from stores import FeatureStore, catalog
from tests.builders import build_store

PART = 102_400


def build(root: Path, images: int, shard_rows: int) -> None:
    random = np.random.default_rng(0)
    for start in range(0, images, PART):
        vectors = random.standard_normal((min(PART, images - start), 768), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        paths = [f"{number // 10_000:05d}.tar/{number:09d}.jpg" for number in range(start, start + len(vectors))]
        build_store(root, paths, {"siglip": vectors}, shard_rows=shard_rows)
    catalog.rewrite(root, catalog.read(root))  # as at the end of `extract`


@click.command()
@click.argument("store", type=click.Path(path_type=Path))
@click.option("--images", default=1_000_000, show_default=True)
@click.option("--shard-rows", default=512, show_default=True)
def main(store: Path, images: int, shard_rows: int) -> None:
    """STORE is made if it is not there (1.6 GB for a million images)."""
    if not store.exists():
        build(store, images, shard_rows)
    seconds = []
    for seed in range(5):
        query = np.random.default_rng(seed + 1).standard_normal(768)
        start = time.perf_counter()
        reader = FeatureStore(store)
        nearest(reader, query, 10)
        seconds.append(time.perf_counter() - start)
    embeddings = reader.arrays("siglip")
    print(f"{len(embeddings):,} embeddings in {len(embeddings.shards):,} shards")
    print(f"median {statistics.median(seconds):.2f} s; each: {', '.join(f'{value:.2f}' for value in seconds)}")


if __name__ == "__main__":
    main()
