"""Images a second through each stage of extraction alone. The slowest stage limits a whole run."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import torch

from pipeline.decoding import jpeg, proof
from pipeline.decoding.batch import DaliInput, batches, pack
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.shared import BATCH, Setup
from pipeline.execution.cores import own_cores
from pipeline.items import Job
from pipeline.networks.device import choose_device
from pipeline.networks.engine import GPU_PIPELINES, Engine
from pipeline.networks.probe.checks import shard_here
from pipeline.specs import SPECS, choose
from stores.shards import write_shard

GPU_DECODING_THREADS = 4
DISK_THREADS = 6
SHARD_ROWS = 512
MAP_CHANNELS = (512, 2048)  # of VGG16 and ResNet-50


def rate(work, parts, threads):
    """Items a second, where `work` returns how many items a part had."""
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, parts)) / (time.perf_counter() - started)


def decoding(crawl, repeats=8):
    """DALI alone, on the crawl's plain JPEGs. Each thread has one batch ready in shared memory, and repeats it."""
    device = choose_device(None)[0]
    setup = Setup({"vgg16": SPECS["vgg16"]}, BATCH, dali=True, dali_progressive=True)
    decoder = Decoder(device, setup.sides, own_cores(), GPU_PIPELINES)
    threads = GPU_DECODING_THREADS if device.type == "cuda" else 1
    files = [path.read_bytes() for path in sorted(crawl.rglob("*.jpg"))[:BATCH]]
    jpegs = [jpeg.parse(data) for data in files if data.endswith(jpeg.END)]
    inputs = [DaliInput(row, parsed, proof.without_extra_row(parsed)) for row, parsed in enumerate(jpegs)]
    batch = next(batches(inputs, setup.sides))
    with ExitStack() as stack:
        lanes = []
        for _ in range(threads):
            _, lane = stack.enter_context(shard_here(device, setup, decoder, None))
            entries = pack(batch, lane.inputs.jpegs)
            lanes.append(lane)
        rate(lambda lane: len(lane.decode(entries)), lanes, threads)  # builds the pipelines
        return rate(lambda lane: sum(len(lane.decode(entries)) for _ in range(repeats)), lanes, threads)


def networks(features, weights):
    """Each set alone, from pictures on the device to features in shared memory."""
    job = Job("", None, choose(features, None, {}), None, weights, (), images=10**6)
    with closing(Engine(job, own_cores())) as engine:
        count = engine.setup.shard_rows if engine.on_gpu else 8 * own_cores()
        repeats = 40 if engine.on_gpu else 2
        with shard_here(engine.device, engine.setup, None, engine.networks) as (_, lane):
            lane.pictures[224].random_(256)

            def compute(name):
                lane.compute(np.empty(0, np.int64), {name: np.arange(count)})
                lane.release()
                return count

            rates = {}
            for name in job.specs:
                compute(name)  # to warm up
                rates[name] = rate(compute, [name] * repeats, threads=1)
            return rates


def disk(folder, shards):
    """VGG16 and ResNet-50 shards, checksummed and synced as a run writes them."""
    pinned = torch.cuda.is_available()
    arrays = [
        torch.rand(SHARD_ROWS, 7, 7, channels, dtype=torch.float16, pin_memory=pinned).numpy()
        for channels in MAP_CHANNELS
    ]

    def write(number):
        for array in arrays:
            keys = np.char.mod("%032x", np.arange(SHARD_ROWS) + SHARD_ROWS * number)
            write_shard(folder / str(array.shape[-1]), keys, array)
        return SHARD_ROWS

    result = rate(write, range(shards), DISK_THREADS)
    shutil.rmtree(folder)
    return result
