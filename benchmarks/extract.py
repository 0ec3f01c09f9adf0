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

import click
import torch

from benchmarks import crawls, host, limits
from benchmarks.reference import write_random_weights
from pipeline.networks.device import choose_device

CNNS, ALL = "vgg16,resnet50", "vgg16,resnet50,tags"
JOBS = {  # crawl, feature sets, further options
    "small-tags": ("small", ALL, []),
    "small": ("small", CNNS, []),
    "small-uint8": ("small", CNNS, ["--dtype", "uint8"]),
    "small-unwritten": ("small", CNNS, []),
    "small-2-workers": ("small", CNNS, ["--workers", 2]),
    "large": ("large", CNNS, []),
    "large-2-workers": ("large", CNNS, ["--workers", 2]),
    "progressive": ("progressive", CNNS, []),
    "mix": ("mix", CNNS, []),
    "first-100": ("small", ALL, []),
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
    _, features, more = JOBS[job]
    program = ["-c", UNWRITTEN] if job.endswith("unwritten") else ["cli.py"]
    crawl = f"{crawl}/0000/000000??.jpg" if job == "first-100" else crawl
    os.sync()
    started = time.perf_counter()
    (run,) = output_of(
        *program, "extract", "--images", crawl, "--store", store, "--features", features, "--json", *options, *more
    )
    whole = time.perf_counter() - started
    shutil.rmtree(store)
    rate = run["seen"] / (run["seconds"] - run["load_seconds"])
    print(f"{job:16} pool5    {rate:10,.2f} images/s; whole command {whole:.1f} s for {run['seen']:,}", flush=True)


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
    gpu, jobs, parts = torch.cuda.is_available(), jobs.split(","), parts.split(",")
    count = count or (60_000 if gpu else 256)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(scratch or temporary)
        weights = write_random_weights(scratch / "weights", ["vgg16", "resnet50", "siglip"]) if random_weights else None
        options = ["--weights", weights] if weights else []
        kinds = dict.fromkeys(JOBS[job][0] for job in jobs)
        counts = {kind: count if kind in ("small", "large") else slow_count or count for kind in kinds}
        folders = {kind: crawls.build(photos, kind, n, scratch / f"{kind}-{n}") for kind, n in counts.items()}
        print(f"{choose_device(None)[1]}, {os.cpu_count()} cores, torch {torch.__version__}")
        for job in jobs if "pool5" in parts else ():
            time_pool5(job, folders[JOBS[job][0]], scratch / "store", options)
        for peer in [peer for peer in ("classic", "dali" if gpu else "openvino") if peer in parts]:
            theirs = [job for job in jobs if job in PEER_JOBS[peer]]
            arguments = [word for job in theirs for word in ("--job", folders[JOBS[job][0]], JOBS[job][1])]
            arguments += ["--limit", peer_count or count, *options]
            for job, run in zip(
                theirs, output_of("-m", "benchmarks.peers", peer, scratch / "peer.h5", *arguments), strict=True
            ):
                print(f"{job:16} {peer:8} {run['images'] / run['seconds']:10,.2f} images/s", flush=True)
        if "limits" in parts:
            alone = limits.networks(ALL, weights)
            alone |= {f"decode, {kind}": limits.decoding(folder) for kind, folder in folders.items()}
            alone |= {f"host, {kind}": host.measure(folder)[0] for kind, folder in folders.items() if gpu}
            alone["disk"] = limits.disk(scratch / "store", 48 if gpu else 6)
            for name, rate in alone.items():
                print(f"alone: {name:20} {rate:10,.2f} images/s")


if __name__ == "__main__":
    main()
