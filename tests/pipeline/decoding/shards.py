"""Decoding files as a worker process and the feeding process do it between them, but all in this process."""

from typing import NamedTuple

import numpy as np
import torch

from pipeline.decoding.decoder import Decoder
from pipeline.decoding.screen import screen
from pipeline.decoding.shared import Setup
from pipeline.items import Item, refusing
from pipeline.networks.probe.checks import local_shard
from pipeline.specs import Spec
from stores.keys import content_hash


class Decoded(NamedTuple):
    items: list[Item]
    pixels: np.ndarray
    by_pillow: list[int]


def decoded(device, files, side=224, dali=True, dali_progressive=True):
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    setup = Setup({"any": Spec("", "", (1,), side)}, len(files), dali, dali and dali_progressive)
    items = [Item(None, "", len(data), data, content_hash=content_hash(data)) for data in files]
    for item in items:
        with refusing(item):
            item.header = screen(item.data)
    with local_shard(device, setup, Decoder(device, [side], 2), None) as (shard, device_shard):
        shard.add(items)
        pixels = device_shard.pictures[side].cpu().numpy()
        pixels[shard.decoded_here] = device_shard.inputs.pictures[side][: len(shard.decoded_here)]
        return Decoded(items, pixels, shard.decoded_here)
