"""Each stage of extraction alone, so that the limit on the whole is visible."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import torch

from pipeline.decoding import jpeg, proof
from pipeline.decoding.batch import Candidate, pack
from pipeline.decoding.batch import batches as cut_into_batches
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.shared import BATCH, Setup
from pipeline.execution.cores import own_cores
from pipeline.items import Job
from pipeline.networks.device import choose_device
from pipeline.networks.engine import GPU_PIPELINES, Engine
from pipeline.networks.probe.checks import shard_here
from pipeline.specs import SPECS, choose
from stores.shards import write_shard


def rate(work, parts, threads):
    """Items a second, where `work` returns how many items a part had."""
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, parts)) / (time.perf_counter() - started)


def decoding(crawl, batches=8):
    """DALI alone, on the crawl's plain JPEGs. Each thread has one batch ready in shared memory, and repeats it."""
    device = choose_device(None)[0]
    setup = Setup({"vgg16": SPECS["vgg16"]}, BATCH, dali=True, dali_progressive=True)
    decoder, threads = Decoder(device, setup.sides, own_cores(), GPU_PIPELINES), 4 if device.type == "cuda" else 1
    files = [path.read_bytes() for path in sorted(crawl.rglob("*.jpg"))[:BATCH]]
    jpegs = [jpeg.parse(data) for data in files if data.endswith(jpeg.END)]
    candidates = [Candidate(row, parsed, proof.as_it_is(parsed)) for row, parsed in enumerate(jpegs)]
    with ExitStack() as stack:
        lanes = [stack.enter_context(shard_here(device, setup, decoder, None))[1] for _ in range(threads)]
        for lane in lanes:
            entries = pack(next(cut_into_batches(candidates, setup.sides)), lane.inputs.jpegs)
        rate(lambda lane: len(lane.decode(entries)), lanes, threads)  # builds the pipelines
        return rate(lambda lane: sum(len(lane.decode(entries)) for _ in range(batches)), lanes, threads)


def networks(features, weights):
    """Each set alone, from pictures on the device to features in shared memory."""
    job = Job("", None, choose(features, None, {}), None, weights, (), images=10**6)
    with closing(Engine(job, own_cores())) as engine:
        count, repeats = (engine.setup.shard_rows, 40) if engine.on_gpu else (8 * own_cores(), 2)
        with shard_here(engine.device, engine.setup, None, engine.networks) as (_, lane):
            lane.pictures[224].random_(256)

            def compute(name):
                lane.compute(np.empty(0, np.int64), {name: np.arange(count)})
                lane.release()
                return count

            return {name: compute(name) and rate(compute, [name] * repeats, 1) for name in job.specs}


def disk(folder, shards):
    """VGG16 and ResNet-50 shards, checksummed and synced as a run writes them."""
    pinned = torch.cuda.is_available()
    arrays = [torch.rand(512, 7, 7, depth, dtype=torch.float16, pin_memory=pinned).numpy() for depth in (512, 2048)]

    def write(number):
        for array in arrays:
            write_shard(folder / str(array.shape[-1]), np.char.mod("%032x", np.arange(512) + 512 * number), array)
        return 512

    result = rate(write, range(shards), 6)
    shutil.rmtree(folder)
    return result
