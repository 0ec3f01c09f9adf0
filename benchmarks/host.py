"""Measures the rate that the host's CPUs allow, in a simulated GPU run whose device and disk take no time.

Everything else counts: listing, starting the worker processes, reading, hashing, screening, extending JPEGs, decoding
the other formats, feeding DALI, checksums and the catalog. DALI's own decoding does not count, although it takes cores
for progressive files.
"""

import os
import tempfile
import threading
import time
from contextlib import ExitStack
from unittest.mock import patch

import click
import numpy as np
import torch
from nvidia import dali

import pipeline
from pipeline.decoding.dali import feed
from pipeline.decoding.shared import BATCH, Setup
from pipeline.execution import processes
from pipeline.networks.lane import Lane, Lanes

# In the worker processes: each proof is worked out and then passes, and shards are empty files.
IN_WORKERS = """
import stores.hdf5, pipeline.decoding.proof as proof
stores.hdf5.write = lambda path, *arguments: path.touch()
proof.spelled = lambda *arguments, real=proof.spelled: real(*arguments) | True
"""


class InstantLane(Lane):
    """Computes nothing. Its features are whatever the shared memory already holds."""

    def decode(self, entries):
        self._lanes.decoder(self.inputs.jpegs, entries)
        return np.ones(len(entries), bool)

    def compute(self, decoded_here, rows, advance):
        self._slot = self._lanes.take_slot()
        advance(1.0)
        return self._slot


class IdleDali:
    """A real DALI pipeline to feed, which has no operators."""

    def __init__(self):
        self._lock = threading.Lock()
        self._pipeline = dali.Pipeline(BATCH, 1, None, prefetch_queue_depth=1)
        with self._pipeline:
            jpegs = dali.fn.external_source(name="jpegs", no_copy=True)
            self._pipeline.set_outputs(jpegs.shape(), dali.fn.external_source(name="heights"))
        self._pipeline.build()

    def __call__(self, jpegs, entries):
        with self._lock:
            feed(self._pipeline, jpegs, entries)
            self._pipeline.run()


class InstantEngine:
    """Stands in for `Engine` on a large GPU."""

    on_gpu = True
    notes = ()
    cpu_at_start = 0.0  # the feeding process's CPU time when the engine was ready

    def __init__(self, job, cores):
        self.recipes = {name: spec.recipe() for name, spec in job.specs.items()}
        self.computed_with = {"device": "simulated", "decoder": "none", "precision": "none"}
        self.setup = Setup(job.specs, shard_rows=512, dali=True, dali_progressive=True)

    def open_lanes(self, common_memory):
        self._lanes = Lanes(torch.device("cpu"), self.setup, common_memory, IdleDali(), None)
        InstantEngine.cpu_at_start = time.process_time()

    def lane(self, memory):
        return InstantLane(self._lanes, memory)

    def close(self):
        pass


STAND_INS = {
    "pipeline.networks.engine.Engine": InstantEngine,
    "pipeline.execution.local.gpus_at_most": lambda job: 1,
    "pipeline.execution.processes.PROGRAM": IN_WORKERS + processes.PROGRAM,
}


def children_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def measure(crawl):
    """Images a second, and the microseconds of CPU that an image takes in the feeding process and in its children."""
    with ExitStack() as stack:
        for name, stand_in in STAND_INS.items():
            stack.enter_context(patch(name, stand_in))
        store = stack.enter_context(tempfile.TemporaryDirectory())
        children_before = children_cpu_seconds()
        run = pipeline.extract(crawl, store, "vgg16,resnet50", quiet=True)
        own = time.process_time() - InstantEngine.cpu_at_start
        children = children_cpu_seconds() - children_before
    images = run.stored + run.set_aside
    return images / run.seconds, 1e6 * own / images, 1e6 * children / images


@click.command(help=__doc__)
@click.argument("crawls", nargs=-1, required=True)
def main(crawls):
    for crawl in crawls:
        rate, own, children = measure(crawl)
        print(f"{crawl}: {rate:,.0f} images/s; CPU an image {own:,.0f} us, and {children:,.0f} us in children")


if __name__ == "__main__":
    main()
