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

PART = 100_000  # images
COPIES = PART // 10  # in each part
PLACEHOLDERS = PART // 50
# Each part has these rows, in this order.
ORIGINAL_ROWS = slice(0, COPIES)
COPY_ROWS = slice(COPIES, 2 * COPIES)
UNRELATED_ROWS = slice(2 * COPIES, PART - PLACEHOLDERS)
PLACEHOLDER_ROWS = slice(PART - PLACEHOLDERS, PART)


def random_directions(count: int, rng: np.random.Generator) -> np.ndarray:
    return unit(rng.standard_normal((count, whitening.width()), np.float32))


def paths_of(part: int) -> list[str]:
    return [f"{part}/{number}.jpg" for number in range(PART)]


def turned(vectors: np.ndarray, cosines: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each vector, turned in a random direction until it is at about its cosine."""
    noise = random_directions(len(vectors), rng)
    return vectors * cosines[:, None] + noise * np.sqrt(1 - cosines[:, None] ** 2)


def build(root: Path, parts: int) -> None:
    rng = np.random.default_rng(0)
    unwhitening = np.linalg.pinv(whitening.matrix(), rcond=1e-3)
    placeholder = random_directions(1, rng).repeat(PLACEHOLDERS, axis=0)
    for part in range(parts):
        vectors = random_directions(PART, rng)
        vectors[COPY_ROWS] = turned(vectors[ORIGINAL_ROWS], rng.uniform(whitening.THRESHOLD, 1, COPIES), rng)
        vectors[PLACEHOLDER_ROWS] = turned(placeholder, rng.uniform(0.93, 1, PLACEHOLDERS), rng)
        build_store(root, paths_of(part), {"siglip": unit(vectors @ unwhitening).astype(np.float16)})


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--parts", default=10, show_default=True, help=f"Of {PART:,} images each.")
def main(folder: Path, parts: int) -> None:
    root = folder / f"store-{parts}"
    out = folder / "duplicates.parquet"
    if not root.exists():
        build(root, parts)
    for arguments in (
        ["duplicates", "--out", out],
        ["report", "--out", folder / "report.html"],
        ["remove", "--dry-run", "0/7.jpg"],
    ):
        before = cpu_seconds_of_children()
        timed(arguments[0], *command(*arguments, "--store", root))
        print(f"  {cpu_seconds_of_children() - before:.1f} s of CPU time", flush=True)

    files = FeatureStore(root).catalog(["path", "content_hash"]).to_pandas()
    cluster_of = files.merge(pd.read_parquet(out), how="left").set_index("path").cluster
    paths = [path for part in range(parts) for path in paths_of(part)]
    clusters = cluster_of[paths].to_numpy().reshape(parts, PART)  # NaN for an image in no cluster
    print(f"copies found: {(clusters[:, ORIGINAL_ROWS] == clusters[:, COPY_ROWS]).mean():.4f}")
    print(f"placeholders in the largest cluster: {(clusters[:, PLACEHOLDER_ROWS] == 0).mean():.4f}")
    print(f"other images in a cluster: {np.isfinite(clusters[:, UNRELATED_ROWS]).sum()}")


if __name__ == "__main__":
    main()
