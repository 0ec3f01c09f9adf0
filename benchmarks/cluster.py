"""Simulated scaling: real Dask workers whose network only waits, then workers that do nothing at all."""

import os
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

import click
import numpy as np

import pipeline
from pipeline.execution import worker
from pipeline.items import Item, to_table
from stores.keys import content_hash
from tests.pipeline.pictures import encode, scene, write

SECONDS_AN_IMAGE = 0.005


class WaitingEngine:
    shard_rows, shards_at_once = 512, 6

    def __init__(self, job, neighbours=0):
        self.recipes = {name: spec.recipe() for name, spec in job.specs.items()}
        self.computed_with = {"device": "simulated", "decoder": "none", "precision": "none"}
        self._device = threading.Lock()

    def __call__(self, items, advance):
        with self._device:
            time.sleep(SECONDS_AN_IMAGE * len(items))
        return {"inception": (items, [np.ones((len(items), 2048), np.float16)])}

    def close(self):
        pass

    abort = close


def answer_at_once(self, task, look=None):
    files = task.files
    hashes = [content_hash(file.path.encode()) for file in files]
    self._claim(task.id, hashes)
    return to_table([Item(file, file.path, 1, content_hash=key) for file, key in zip(files, hashes, strict=True)])


def dask_setup(_):
    """Dask calls this in each worker."""
    sys.modules["pipeline.networks.engine"] = types.SimpleNamespace(Engine=WaitingEngine)
    if os.environ.get("BENCHMARK_IDLE_WORKERS"):
        worker.Worker.run = answer_at_once


def rate(scratch, count, workers, picture):
    crawl = scratch / f"crawl-{count}"
    for start in range(0, count, 1000):
        numbers = range(start, min(start + 1000, count))
        write(crawl / str(start), {f"{number}.jpg": picture and picture + b"%d" % number for number in numbers})
    run = pipeline.extract(crawl, scratch / f"store-{count}", "inception", workers=workers, device="cpu", quiet=True)
    assert run.stored == count
    return count / (run.seconds - run.load_seconds)


@click.command(help=__doc__)
def main():
    os.environ["DASK_DISTRIBUTED__WORKER__PRELOAD"] = "['benchmarks.cluster']"
    with tempfile.TemporaryDirectory() as scratch:
        picture = encode(scene(0, 32, 32))
        one, eight = (rate(Path(scratch), 8192 * workers, workers, picture) for workers in (1, 8))
        print(f"1 worker {one:,.0f} images/s, 8 workers {eight:,.0f}: {eight / one / 8:.0%} of 8x")
        os.environ["BENCHMARK_IDLE_WORKERS"] = "1"
        print(f"coordinator alone, listing included: {rate(Path(scratch), 300_000, 2, b''):,.0f} images/s")


if __name__ == "__main__":
    main()
