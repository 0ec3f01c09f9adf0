"""Times pool5's networks alone on this CPU, beside OpenVINO in throughput mode, on the same pictures.

The contenders take turns, and each one's best round counts. Install the `bench` extra for OpenVINO.
"""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import click
import torch
from dask.system import CPU_COUNT

from benchmarks.openvino_peer import OpenVinoNetwork
from pipeline.networks.backbone import Backbone
from pipeline.networks.ops.choice import cpu_ops
from pipeline.specs import DEFAULT, SPECS, array_names


class Pool5Network:
    """One backbone, shared by a thread for each core."""

    def __init__(self, name, ops, weights, batch, threads):
        self.backbone = Backbone(SPECS[name], ops, weights, batch)
        self.threads = threads

    def seconds(self, pictures):
        started = time.perf_counter()
        list(self.threads.map(self.backbone, pictures.split(self.backbone.batch)))
        return time.perf_counter() - started


def best_seconds(networks, pictures, rounds):
    """For each contender, the wall-clock and the CPU seconds that a picture takes."""
    timings = defaultdict(list)
    for _ in range(1 + rounds):
        for contender, network in networks.items():
            started = time.process_time()
            wall = network.seconds(pictures)
            cpu = time.process_time() - started
            timings[contender].append((wall, cpu))
    # The first round only warms up.
    return {contender: torch.tensor(rows[1:]).amin(0) / len(pictures) for contender, rows in timings.items()}


def report(title, seconds):
    peer = min(wall for contender, (wall, _) in seconds.items() if contender.startswith("OpenVINO"))
    for contender, (wall, cpu) in seconds.items():
        figures = f"{1 / wall:7.2f} images/s {peer / wall:5.2f}x {1000 * cpu:7.1f} CPU ms an image"
        print(f"{title:14} {contender:38} {figures}", flush=True)


@click.command(help=__doc__)
@click.option("--features", default=",".join(DEFAULT), show_default=True)
@click.option("--batches", default=4, show_default=True, help="Batches for each core in a round.")
@click.option("--batch", default=1, show_default=True, help="Pictures in a batch.")
@click.option("--rounds", default=3, show_default=True, help="After one to warm up.")
@click.option("--all-ops", is_flag=True, help="Also time the operations that pool5 falls back on.")
@click.option("--weights")
def main(features, batches, batch, rounds, all_ops, weights):
    torch.manual_seed(0)
    total = defaultdict(int)
    with ThreadPoolExecutor(CPU_COUNT, initializer=torch.set_num_threads, initargs=(1,)) as threads:
        for name in array_names(features, {}):
            peer = OpenVinoNetwork(name, weights, batch)
            networks = {f"OpenVINO, {peer.precision}": peer}
            for ops in cpu_ops() if all_ops else cpu_ops()[:1]:
                networks[f"pool5, {ops.name}, {ops.precision}"] = Pool5Network(name, ops, weights, batch, threads)
            side = SPECS[name].side
            pictures = torch.randint(256, (CPU_COUNT * batches * batch, side, side, 3), dtype=torch.uint8)
            seconds = best_seconds(networks, pictures, rounds)
            report(name, seconds)
            for contender in seconds:
                total[contender] += seconds[contender]
    report("together", total)


if __name__ == "__main__":
    main()
