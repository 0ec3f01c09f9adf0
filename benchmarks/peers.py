"""What people write in place of pool5. No peer hashes, screens, keeps a catalog or syncs to disk.

\b
classic:  Pillow in DataLoader workers, float32 networks, h5py.
dali:     DALI, float16, channels-last, torch.compile, and h5py in a writer thread.
openvino: OpenVINO's networks alone on the CPU, in throughput mode. It needs the `bench` extra.
"""

import json
import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import h5py
import numpy as np
import torch
from PIL import Image

from benchmarks.openvino_peer import OpenVinoNetwork
from benchmarks.reference import Normalised, Reference
from pipeline.specs import SPECS, array_names

WAITING_BATCHES = 8  # for the writer thread


class Photos(torch.utils.data.Dataset):
    """Files as resized uint8 pictures. A broken file gives a black one."""

    def __init__(self, paths, side=224):
        self.paths = paths
        self.size = (side, side)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index]).convert("RGB").resize(self.size, Image.Resampling.BILINEAR)
        except OSError:
            image = Image.new("RGB", self.size)
        return torch.from_numpy(np.array(image))


def classic_batches(paths, batch, device):
    gpu = device == "cuda"
    for pictures in torch.utils.data.DataLoader(Photos(paths), batch, num_workers=os.cpu_count(), pin_memory=gpu):
        yield pictures.to(device, non_blocking=True)


def dali_batches(paths, batch, device):
    from nvidia import dali
    from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    @dali.pipeline_def(batch_size=batch, num_threads=os.cpu_count(), device_id=0)
    def pipeline():
        jpegs, _ = dali.fn.readers.file(files=paths, name="files")
        return dali.fn.resize(dali.fn.decoders.image(jpegs, device="mixed"), size=[224, 224])

    for (out,) in DALIGenericIterator(pipeline(), ["x"], reader_name="files", last_batch_policy=LastBatchPolicy.FILL):
        yield out["x"]


class TorchPeer:
    """Reads files and writes an HDF5 file, as the dali peer if `fast` and else as the classic one."""

    def __init__(self, fast, weights):
        self.fast = fast
        self.weights = weights
        self.networks = {}
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.batch = 256 if self.device == "cuda" else 16
        torch.backends.cudnn.benchmark = True

    def load(self, name):
        network = Reference(name, self.weights)
        network = Normalised(network, torch.channels_last, torch.float16) if self.fast else Normalised(network)
        network = network.to(self.device)
        network = torch.compile(network, dynamic=False) if self.fast else network
        with torch.inference_mode():
            network(torch.zeros(self.batch, 224, 224, 3, dtype=torch.uint8, device=self.device)).cpu()
        return network

    def seconds(self, paths, names, out):
        self.networks |= {name: self.load(name) for name in names if name not in self.networks}
        started = time.perf_counter()
        with torch.inference_mode(), h5py.File(out, "w") as file:
            for name in names:
                file.create_dataset(name, (len(paths), *SPECS[name].shape), "f2")
            write_all = write_in_a_thread if self.fast else write_in_turn
            write_all(file, self.features(paths, names))
        seconds = time.perf_counter() - started
        os.remove(out)
        return seconds

    def features(self, paths, names):
        """For each batch, its first row and its features by name, still on the device."""
        read = dali_batches if self.fast else classic_batches
        batches = read(paths, self.batch, self.device)
        for start, pictures in zip(range(0, len(paths), self.batch), batches, strict=True):
            count = len(paths) - start  # DALI fills up the last batch
            yield start, {name: self.networks[name](pictures)[:count].half().contiguous() for name in names}


def write(file, start, features, copied=None):
    if copied is not None:
        copied.synchronize()
    for name, rows in features.items():
        file[name][start : start + len(rows)] = rows.cpu().numpy()


def write_in_turn(file, batches):
    for start, features in batches:
        write(file, start, features)


def write_in_a_thread(file, batches):
    """The GPU goes on with later batches while earlier ones are written."""
    waiting = deque()
    with ThreadPoolExecutor(1) as writer:
        for start, features in batches:
            pinned = {name: rows.to("cpu", non_blocking=True) for name, rows in features.items()}
            copied = torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None
            waiting.append(writer.submit(write, file, start, pinned, copied))
            if len(waiting) > WAITING_BATCHES:
                waiting.popleft().result()
        for job in waiting:
            job.result()


class OpenVinoPeer:
    """The networks alone: the pictures are decoded before the clock starts, and nothing is written."""

    def __init__(self, weights):
        self.weights = weights
        self.networks = {}

    def seconds(self, paths, names, out):
        total = 0
        for name in names:
            if name not in self.networks:
                self.networks[name] = OpenVinoNetwork(name, self.weights)
            pictures = torch.stack(list(Photos(paths, SPECS[name].side)))
            self.networks[name].seconds(pictures[: 2 * os.cpu_count()])  # warms up every stream
            total += self.networks[name].seconds(pictures)
        return total


@click.command(help=__doc__)
@click.argument("peer", type=click.Choice(["classic", "dali", "openvino"]))
@click.argument("out")
@click.option("--job", "jobs", type=(str, str), multiple=True, help="A crawl and its feature sets. Repeatable.")
@click.option("--limit", type=int)
@click.option("--weights")
def main(peer, out, jobs, limit, weights):
    if peer == "dali" and not torch.cuda.is_available():
        raise click.UsageError("The dali peer needs a GPU. On a CPU the fastest peer is openvino.")
    runner = OpenVinoPeer(weights) if peer == "openvino" else TorchPeer(peer == "dali", weights)
    for crawl, features in jobs:
        paths = sorted(str(path) for path in Path(crawl).rglob("*.*"))[:limit]
        seconds = runner.seconds(paths, array_names(features, {}), out)
        print(json.dumps({"images": len(paths), "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
