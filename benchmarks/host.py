"""What the host alone allows: a GPU run's threads and shards, with DALI, the networks and the disk taking no time."""

import os
import tempfile
import time
from contextlib import ExitStack
from unittest.mock import patch

import click
import numpy as np
import torch
from dask.system import CPU_COUNT

import pipeline
from pipeline.decoding.decoder import Decoder


class InstantEngine:
    shard_rows, shards_at_once, on_gpu = 512, 6, True
    cpu_at_start = 0.0

    def __init__(self, job):
        self.recipes = {name: spec.recipe() for name, spec in job.specs.items()}
        self.computed_with = {"device": "simulated", "decoder": "none", "precision": "none"}
        self._rows = {name: np.ones((self.shard_rows, *spec.shape), np.float16) for name, spec in job.specs.items()}
        self._decoder = Decoder(torch.device("meta"), [224], CPU_COUNT)
        self.abort, self.close = self._decoder.abort, self._decoder.close
        InstantEngine.cpu_at_start = time.process_time()

    def __call__(self, items, advance):
        self._decoder(items)
        items = [item for item in items if item.status == "stored"]
        return {name: (items, [rows[: len(items)]]) for name, rows in self._rows.items()}


STAND_INS = {
    "pipeline.networks.engine.Engine": InstantEngine,
    "pipeline.decoding.decoder.Decoder._fast": lambda *arguments: [],
    "stores.hdf5.write": lambda path, *arguments: path.touch(),
}


def measure(crawl):
    """Images a second, and the microseconds of CPU that an image takes in the main process and in its children."""
    with ExitStack() as stack:
        for name, stand_in in STAND_INS.items():
            stack.enter_context(patch(name, stand_in))
        store, before = stack.enter_context(tempfile.TemporaryDirectory()), sum(os.times()[2:4])
        run = pipeline.extract(crawl, store, "vgg16,resnet50", device="cpu", quiet=True)
        own, children = time.process_time() - InstantEngine.cpu_at_start, sum(os.times()[2:4]) - before
    return run.seen / (run.seconds - run.load_seconds), 1e6 * own / run.seen, 1e6 * children / run.seen


@click.command(help=__doc__)
@click.argument("crawls", nargs=-1, required=True)
def main(crawls):
    for crawl in crawls:
        rate, own, children = measure(crawl)
        print(f"{crawl}: {rate:,.0f} images/s; CPU an image {own:,.0f} us, and {children:,.0f} us in children")


if __name__ == "__main__":
    main()
