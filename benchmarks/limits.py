"""Each stage of extraction alone, so that the limit on the whole is visible."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from dask.system import CPU_COUNT

from pipeline.decoding import pillow
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.screen import screened
from pipeline.inputs.find import find
from pipeline.inputs.read import read
from pipeline.items import File, Job
from pipeline.networks.engine import Engine, choose_device
from pipeline.specs import choose
from stores.shards import write_shard


def rate(work, parts, threads):
    """Items a second, where `work` returns how many items a part had."""
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, parts)) / (time.perf_counter() - started)


def tasks(crawl, each=512):
    listings = find([crawl], crawl / "no store")
    files = [File(source, *row.values()) for source, table in listings.items() for row in table.to_pylist()]
    each = 1 if files[0].path.endswith(".tar") else each
    return [files[start : start + each] for start in range(0, len(files), each)]


def images(files):
    return (item for item in screened(read(files)) if item.data)


def reading(crawl, threads):
    """Read, hash and screen."""
    return rate(lambda files: sum(1 for _ in images(files)), tasks(crawl), threads)


def decoding(crawl, shards=12):
    device = choose_device(None)[0]
    decoder = Decoder(device, [224], CPU_COUNT)
    with pillow.settings():
        parts = [list(images(files)) for files in islice(tasks(crawl), shards)]

        def decode(items):
            with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
                return len(decoder(items)[224][:, 0, 0].cpu())

        rate(decode, [part[:64] for part in parts], 6)
        result = rate(decode, parts, 6)
    decoder.close()
    return result


def networks(features, weights, seconds=4.0):
    engine = Engine(Job("", None, choose(features, None, {}), None, weights, ()))
    rates = {}
    for name, backbone in engine.backbones.items():
        pictures = torch.randint(256, (backbone.batch, 224, 224, 3), dtype=torch.uint8, device=engine.device)
        backbone(pictures)[0][0].cpu()
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            backbone(pictures)[0][0].cpu()
            count += backbone.batch
        rates[name] = count / (time.perf_counter() - started)
    engine.close()
    return rates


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
