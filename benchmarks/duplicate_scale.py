"""Times `duplicates`, `report` and `remove` on a large synthetic store, and counts the planted copies that are found.

python -m benchmarks.duplicate_scale FOLDER      # keeps the store there, 1.7 GB for a million

The whitened embeddings point in random directions, which is the hardest case for an index. A tenth of them are copies,
at cosines from the threshold to 1, and one in fifty is a version of a single placeholder.
"""

import resource
from pathlib import Path

import click
import numpy as np
import pandas as pd

from benchmarks.scale import command, timed
from pipeline.duplicates import whitening
from pipeline.duplicates.whitening import unit
from stores import FeatureStore
from tests.builders import build_store

PART = 100_000
COPIES, PLACEHOLDERS = PART // 10, PART // 50  # in each part


def turned(vectors: np.ndarray, cosines: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    noise = unit(chance.standard_normal(vectors.shape, np.float32))
    return vectors * cosines[:, None] + noise * np.sqrt(1 - cosines[:, None] ** 2)


def build(root: Path, parts: int) -> None:
    chance = np.random.default_rng(0)
    back = np.linalg.pinv(whitening.matrix(), rcond=1e-3)
    placeholder = unit(chance.standard_normal((1, len(back)), np.float32)).repeat(PLACEHOLDERS, axis=0)
    for part in range(parts):
        vectors = unit(chance.standard_normal((PART, len(back)), np.float32))
        vectors[COPIES : 2 * COPIES] = turned(vectors[:COPIES], chance.uniform(whitening.THRESHOLD, 1, COPIES), chance)
        vectors[-PLACEHOLDERS:] = turned(placeholder, chance.uniform(0.93, 1, PLACEHOLDERS), chance)
        paths = [f"{part}/{number}.jpg" for number in range(PART)]
        build_store(root, paths, {"siglip": unit(vectors @ back).astype(np.float16)})


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--parts", default=10, show_default=True, help=f"Of {PART:,} images each.")
def main(folder: Path, parts: int) -> None:
    root, out = folder / f"store-{parts}", folder / "duplicates.parquet"
    if not root.exists():
        build(root, parts)
    for arguments in (
        ["duplicates", "--out", out],
        ["report", "--out", folder / "report.html"],
        ["remove", "--dry-run", "0/7.jpg"],
    ):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        timed(arguments[0], *command(*arguments, "--store", root))
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"  {after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.1f} s of CPU time", flush=True)

    files = FeatureStore(root).catalog(["path", "content_hash"]).to_pandas()
    cluster_of = files.merge(pd.read_parquet(out), how="left").set_index("path").cluster
    paths = [f"{part}/{number}.jpg" for part in range(parts) for number in range(PART)]
    clusters = cluster_of[paths].to_numpy().reshape(parts, PART)
    print(f"copies found: {(clusters[:, :COPIES] == clusters[:, COPIES : 2 * COPIES]).mean():.4f}")
    print(f"placeholders in the largest cluster: {(clusters[:, -PLACEHOLDERS:] == 0).mean():.4f}")
    print(f"other images in a cluster: {np.isfinite(clusters[:, 2 * COPIES : -PLACEHOLDERS]).sum()}")


if __name__ == "__main__":
    main()
