"""The checks of the decoder and of the networks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.decoding import pillow
from pipeline.decoding.screen import screen
from pipeline.decoding.shard import Shard
from pipeline.decoding.shared import BATCH, Setup, memory_file
from pipeline.items import File, Item, refusing
from pipeline.networks.lane import Lane, Lanes
from pipeline.networks.probe import pictures, values
from pipeline.networks.runner import Runner
from stores.catalog import STORED
from stores.files import StrPath
from stores.keys import content_hash

if TYPE_CHECKING:
    from pipeline.decoding.decoder import Decoder

ROWS = 8
PIXEL_TOLERANCE = 1.0  # of 255, on a picture's average
BORDER_TOLERANCE = 2.0
FEATURE_TOLERANCE = 0.14  # of a row's length, which is a cosine of 0.99


class WrongResult(Exception):
    """A part ran, and gave something else than the reference."""


def check_decoder(device: torch.device, setup: Setup, decoder: "Decoder", full_batch: bool) -> None:
    """Baseline files, progressive ones and the cut one make three batches, which builds each pipeline in turn."""
    files = {kind: data for kind, data in pictures.whole_jpegs().items() if setup.gives_dali(kind == "progressive")}
    kinds = list(files)
    if full_batch:
        kinds[:0] = [kinds[0]] * (BATCH - len(kinds) + setup.dali_progressive)
    with shard_here(device, replace(setup, shard_rows=len(kinds) + 1), decoder, None) as (shard, lane):
        shard.add([item_of(files[kind], setup) for kind in kinds])
        with _libjpeg_unheard():
            shard.add([item_of(pictures.cut_jpeg(files[kinds[0]]), setup)])
    if shard.items[-1].status == STORED:
        raise WrongResult("it took a cut JPEG for whole")
    for row, kind in enumerate(kinds):
        if shard.items[row].status != STORED or row in shard.decoded_here:
            raise WrongResult(f"it did not decode a whole {kind} JPEG")
    for row, (kind, data) in enumerate(files.items(), len(kinds) - len(files)):
        for side, expected in zip(setup.sides, pillow.resized(data, screen(data), setup.sides), strict=True):
            _compare(kind, lane.pictures[side][row].cpu().numpy(), expected)


def _compare(kind: str, found: np.ndarray, expected: np.ndarray) -> None:
    errors = np.abs(found.astype(int) - expected)
    border = np.concatenate([errors[0], errors[-1], errors[:, 0], errors[:, -1]])
    if errors.mean() > PIXEL_TOLERANCE or border.mean() > BORDER_TOLERANCE:
        raise WrongResult(
            f"a {kind} JPEG is off by {errors.mean():.1f} of 255, and by {border.mean():.1f} at its border"
        )


def check_networks(device: torch.device, setup: Setup, networks: Runner, weights: StrPath | None) -> None:
    with shard_here(device, replace(setup, shard_rows=ROWS), None, networks) as (shard, _):
        shard.add([item_of(data, setup) for data in pictures.for_networks()])
        for name, (_, arrays) in shard.compute().items():
            found, expected = values.sketch(*arrays), values.expected(networks.backbones[name], weights)
            errors, lengths = np.linalg.norm(found - expected, axis=1), np.linalg.norm(expected, axis=1)
            if not np.all(errors <= FEATURE_TOLERANCE * lengths):
                raise WrongResult(f"{name} is off by {errors.sum() / lengths.sum():.0%}")


@contextmanager
def _libjpeg_unheard() -> Iterator[None]:
    """DALI lets libjpeg print its complaint of the cut picture, which a user would take to be about the crawl."""
    standard_error = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)


def item_of(data: bytes, setup: Setup) -> Item:
    item = Item(File("", "", len(data), 0, 0), "", len(data), data, header=screen(data))
    item.content_hash, item.needs = content_hash(data), tuple(setup.specs)
    return item


@contextmanager
def shard_here(
    device: torch.device, setup: Setup, decoder: "Decoder | None", networks: Runner | None
) -> Iterator[tuple[Shard, Lane]]:
    """A shard as a worker process has it, but in this process."""
    with ExitStack() as stack:
        own, common = memory_file(), memory_file()
        for descriptor in (own, common):
            stack.callback(os.close, descriptor)
        lanes = stack.enter_context(closing(Lanes(device, setup, common, decoder, networks)))
        lane = Lane(lanes, own)
        yield Shard(lane, setup, lane.inputs, lanes.slots, refusing), lane
