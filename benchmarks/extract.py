"""Times `pool5 extract` beside its peers and its limits, on crawls built from a folder of photos.

Rates leave out loading the networks (and the DALI peer's compilation), and count all else. "whole
command" is pool5 from the shell, imports and loading included.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import torch

from benchmarks import crawls, host, limits
from benchmarks.reference import write_random_weights
from pipeline.networks.device import choose_device

CNNS = "vgg16,resnet50"
ALL = "vgg16,resnet50,tags"


class Job(NamedTuple):
    """One timed `pool5 extract`."""

    crawl: str
    features: str
    options: tuple = ()


JOBS = {
    "small-tags": Job("small", ALL),
    "small": Job("small", CNNS),
    "small-uint8": Job("small", CNNS, ("--dtype", "uint8")),
    "small-unwritten": Job("small", CNNS),
    "small-2-workers": Job("small", CNNS, ("--workers", 2)),
    "large": Job("large", CNNS),
    "large-2-workers": Job("large", CNNS, ("--workers", 2)),
    "progressive": Job("progressive", CNNS),
    "mix": Job("mix", CNNS),
    "first-100": Job("small", ALL),
}
PEER_JOBS = {
    "classic": ["small-tags", "small", "large", "progressive", "mix"],
    "dali": ["small-tags", "small", "large", "progressive"],  # it does not survive the mix
    "openvino": ["small-tags", "small"],  # the networks alone, so the crawl makes no difference
}
UNWRITTEN = """
import cli, pipeline.execution.processes as processes
processes.PROGRAM = "import stores.hdf5; stores.hdf5.write = lambda path, *_: path.touch(); " + processes.PROGRAM
cli.main()
"""


def output_of(*arguments):
    os.sync()  # so that one contender's dirty pages do not slow the next
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr[-3000:])
    return [json.loads(line) for line in done.stdout.splitlines()]


def time_pool5(job, crawl, store, options):
    program = ["-c", UNWRITTEN] if job.endswith("unwritten") else ["cli.py"]
    crawl = f"{crawl}/0000/000000??.jpg" if job == "first-100" else crawl
    os.sync()
    started = time.perf_counter()
    arguments = ["--images", crawl, "--store", store, "--features", JOBS[job].features, *JOBS[job].options]
    (run,) = output_of(*program, "extract", "--json", *arguments, *options)
    whole = time.perf_counter() - started
    shutil.rmtree(store)
    rate = run["seen"] / (run["seconds"] - run["load_seconds"])
    print(f"{job:16} pool5    {rate:10,.2f} images/s; whole command {whole:.1f} s for {run['seen']:,}", flush=True)


def time_peer(peer, jobs, crawl_folders, scratch, options):
    jobs = [job for job in jobs if job in PEER_JOBS[peer]]
    arguments = []
    for job in jobs:
        arguments += ["--job", crawl_folders[JOBS[job].crawl], JOBS[job].features]
    runs = output_of("-m", "benchmarks.peers", peer, scratch / "peer.h5", *arguments, *options)
    for job, run in zip(jobs, runs, strict=True):
        print(f"{job:16} {peer:8} {run['images'] / run['seconds']:10,.2f} images/s", flush=True)


def time_limits(crawl_folders, scratch, weights, gpu):
    """Each stage alone."""
    rates = limits.networks(ALL, weights)
    rates |= {f"decode, {kind}": limits.decoding(folder) for kind, folder in crawl_folders.items()}
    if gpu:
        rates |= {f"host, {kind}": host.measure(folder)[0] for kind, folder in crawl_folders.items()}
    rates["disk"] = limits.disk(scratch / "store", 48 if gpu else 6)
    for name, rate in rates.items():
        print(f"alone: {name:20} {rate:10,.2f} images/s")


@click.command(help=__doc__)
@click.argument("photos")
@click.option("--count", type=int, help="Files a crawl.  [default: 60,000 with a GPU, else 256]")
@click.option("--slow-count", type=int, help="Files in the progressive and mix crawls.  [default: --count]")
@click.option("--peer-count", type=int, help="Give the peers only this many of them.")
@click.option("--jobs", default=",".join(JOBS), show_default=True)
@click.option("--parts", default="pool5,classic,dali,openvino,limits", show_default=True)
@click.option("--scratch", help="Keep the crawls here. Its disk is the one measured.")
@click.option("--random-weights", is_flag=True, help="For a machine with no network; the speed is the same.")
def main(photos, count, slow_count, peer_count, jobs, parts, scratch, random_weights):
    gpu = torch.cuda.is_available()
    jobs = jobs.split(",")
    parts = parts.split(",")
    count = count or (60_000 if gpu else 256)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(scratch or temporary)
        weights = write_random_weights(scratch / "weights", ["vgg16", "resnet50", "siglip"]) if random_weights else None
        options = ["--weights", weights] if weights else []
        crawl_folders = {}
        for kind in dict.fromkeys(JOBS[job].crawl for job in jobs):
            files = slow_count if slow_count and kind in ("progressive", "mix") else count
            crawl_folders[kind] = crawls.build(photos, kind, files, scratch / f"{kind}-{files}")
        print(f"{choose_device(None)[1]}, {os.cpu_count()} cores, torch {torch.__version__}")
        if "pool5" in parts:
            for job in jobs:
                time_pool5(job, crawl_folders[JOBS[job].crawl], scratch / "store", options)
        for peer in ("classic", "dali" if gpu else "openvino"):
            if peer in parts:
                time_peer(peer, jobs, crawl_folders, scratch, ["--limit", peer_count or count, *options])
        if "limits" in parts:
            time_limits(crawl_folders, scratch, weights, gpu)


if __name__ == "__main__":
    main()
