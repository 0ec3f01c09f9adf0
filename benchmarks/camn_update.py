"""`update` against a full `train`: add the first two thirds of the later posts, and score the last third.

python -m benchmarks.camn_update RUN TRAIN LATER [--store DIR] [other options of train]

RUN was trained on TRAIN. `update` never reads POOL5_TEXT_CACHE here, so a cache can only favour `train`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from models import load

PROGRAM = [sys.executable, str(Path(__file__).parents[1] / "cli.py")]


def cpu_seconds(*arguments: str | Path, **environment: str) -> float:
    before = os.times()
    subprocess.run([*PROGRAM, *map(str, arguments)], check=True, capture_output=True, env=os.environ | environment)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "train", "later"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--store", default="store")
    options, training = parser.parse_known_args()
    later = pq.read_table(options.later).sort_by("created_at")
    cut = 2 * len(later) // 3
    with tempfile.TemporaryDirectory() as temporary:
        added = Path(temporary, "added.parquet")
        whole = Path(temporary, "whole.parquet")
        updated = Path(temporary, "updated")
        trained = Path(temporary, "trained")
        pq.write_table(later[:cut], added)
        pq.write_table(pa.concat_tables([pq.read_table(options.train), later[:cut]]), whole)
        store = "--store", options.store
        seconds = {
            options.run: 0.0,
            updated: cpu_seconds("update", options.run, "--data", added, "--out", updated, *store, POOL5_TEXT_CACHE=""),
            trained: cpu_seconds("train", "camn", "--data", whole, "--out", trained, *store, *training),
        }
        print("| run | CPU seconds | precision@1 of all | stated |")
        for name, (folder, spent) in zip(("as it was", "updated", "trained again"), seconds.items(), strict=True):
            result = load(folder, options.store).evaluate(later[cut:].to_pylist())
            low, high = result.intervals["precision@1 of all"]
            best = result.reliability["users"]["best"]
            print(f"| {name} | {spent:.1f} | {best['true']:.3f} [{low:.3f}, {high:.3f}] | {best['stated']:.3f} |")


if __name__ == "__main__":
    main()
