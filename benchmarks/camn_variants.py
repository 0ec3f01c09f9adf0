"""Train CAMN's variants, cut down for a CPU, and score them on later posts and on those of them with a picture.

python -m benchmarks.camn_variants TRAIN TEST --store DIR [--seeds 3] [--variant coa,dan]
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from models import train
from models.camn.config import MEMORY_VARIANTS, QUERY_VARIANTS, VARIANTS
from models.training.train import load_table

# Every variant learns from all of TRAIN, for a number of epochs that was chosen beforehand.
SHARED = {"max_candidates": 20, "validation_share": 0, "test_share": 0, "refit": False, "epochs": 4}
NETWORK = {"dimension": 32, "hops": 1, "memories": 3, "words": 16, "batch_size": 128}
METRICS = ("precision@1", "mrr")


def print_row(name: str, runs: list[list[dict[str, float]]]) -> None:
    """`runs` has, for each seed, the metrics of each part of the test posts."""
    cells = []
    for part in zip(*runs, strict=True):
        for metric in METRICS:
            values = [metrics[metric] for metrics in part]
            spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
            cells.append(f"{statistics.fmean(values):.3f}{spread}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--store", default="store")
    parser.add_argument("--seeds", type=int, default=3, help="for the paper's networks; the others get one")
    parser.add_argument("--variant", default=",".join(VARIANTS))
    options = parser.parse_args()
    known, test = (load_table("posts", path, options.store) for path in (options.train, options.test))
    parts = test, test.take([row for row, picture in enumerate(test.image_hashes) if picture])

    print(f"| variant | {' | '.join(METRICS)} | {' | '.join(f'{metric} with a picture' for metric in METRICS)} |")
    results = defaultdict(list)
    for variant in options.variant.split(","):
        is_network = variant in MEMORY_VARIANTS + QUERY_VARIANTS
        for seed in range(options.seeds if is_network else 1):
            settings = SHARED | (NETWORK if is_network else {}) | {"variant": variant, "seed": seed}
            with tempfile.TemporaryDirectory() as folder:
                run = train("camn", known, options.store, Path(folder, "run"), settings=settings, progress=False)
                evaluations = [run.evaluate(part) for part in parts]
            results[variant].append([evaluation.metrics for evaluation in evaluations])
        print_row(variant, results[variant])
    for baseline in evaluations[0].baselines:
        print_row(baseline, [[evaluation.baselines[baseline] for evaluation in evaluations]])
    print("counted posts:", *(evaluation.counts["counted"] for evaluation in evaluations))


if __name__ == "__main__":
    main()
