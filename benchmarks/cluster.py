"""Measures how a run scales over Dask workers, with no GPU.

The workers are real, but their networks only sleep. A last run has workers that do nothing at all, which gives the
most that the `extract` process can plan and record.
"""

import os
import tarfile
import tempfile
import threading
import time
from pathlib import Path

import click
import numpy as np

import pipeline
from benchmarks.host import IN_WORKERS, InstantEngine, InstantLane
from pipeline.execution import processes, worker
from pipeline.items import Item, to_table
from pipeline.networks import engine
from stores.keys import content_hash
from tests.pipeline.pictures import encode, scene, write

SECONDS_AN_IMAGE = 0.005
IMAGES_PER_WORKER = 8192


class WaitingLane(InstantLane):
    """Sleeps for as long as a device would compute, one shard at a time."""

    device = threading.Lock()

    def compute(self, decoded_here, rows, advance):
        with self.device:
            time.sleep(SECONDS_AN_IMAGE * len(rows["inception"]))
        return super().compute(decoded_here, rows, advance)


class WaitingEngine(InstantEngine):
    """Stands in for `Engine` on a device that takes SECONDS_AN_IMAGE."""

    def lane(self, memory):
        return WaitingLane(self._lanes, memory)


def answer_at_once(self, task, crash_log=None):
    """Stands in for `Worker.run`. It claims the hashes and returns rows, and reads no file."""
    files = task.files
    hashes = [content_hash(file.path.encode()) for file in files]
    self.shared.claim(task.id, hashes, np.ones(len(files), bool))
    return to_table([Item(file, file.path, 1, content_hash=key) for file, key in zip(files, hashes, strict=True)])


def dask_setup(_):
    """Dask calls this in each worker."""
    engine.Engine = WaitingEngine
    processes.PROGRAM = IN_WORKERS + processes.PROGRAM
    if os.environ.get("BENCHMARK_IDLE_WORKERS"):
        worker.Worker.run = answer_at_once


def rate(scratch, count, workers, picture, as_tar=False):
    """Images a second on a new crawl of distinct copies of `picture`, or of empty files if that is empty."""
    crawl = scratch / f"crawl-{count}"
    for start in range(0, count, 1000):
        numbers = range(start, min(start + 1000, count))
        write(crawl / str(start), {f"{number}.jpg": picture and picture + b"%d" % number for number in numbers})
    if as_tar:
        with tarfile.open(scratch / "crawl.tar", "w", format=tarfile.GNU_FORMAT) as archive:
            archive.add(crawl, ".")
        crawl = scratch / "crawl.tar"
    run = pipeline.extract(crawl, scratch / f"store-{count}", "inception", workers=workers, device="cpu", quiet=True)
    assert run.stored == count
    return count / (run.seconds - run.load_seconds)


@click.command(help=__doc__)
def main():
    os.environ["DASK_DISTRIBUTED__WORKER__PRELOAD"] = "['benchmarks.cluster']"
    with tempfile.TemporaryDirectory() as scratch:
        picture = encode(scene(0, 128, 24), quality=75)
        one = rate(Path(scratch), IMAGES_PER_WORKER, 1, picture)
        eight = rate(Path(scratch), IMAGES_PER_WORKER * 8, 8, picture)
        print(f"1 worker {one:,.0f} images/s, 8 workers {eight:,.0f}: {eight / one / 8:.0%} of 8x")
        four = rate(Path(scratch), IMAGES_PER_WORKER * 4, 4, picture, as_tar=True)
        print(f"4 workers on one tar {four:,.0f} images/s: {four / one / 4:.0%} of 4x")
        os.environ["BENCHMARK_IDLE_WORKERS"] = "1"
        idle = rate(Path(scratch), 300_000, 2, b"")
        print(f"the extract process alone, listing included: {idle:,.0f} images/s")


if __name__ == "__main__":
    main()
