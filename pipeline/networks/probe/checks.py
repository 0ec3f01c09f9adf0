"""Checks a loaded decoder against Pillow, and loaded networks against their float32 values."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.decoding import pillow
from pipeline.decoding.screen import screen
from pipeline.decoding.shard import Shard, item_in_memory
from pipeline.decoding.shared import BATCH, Setup
from pipeline.items import Item
from pipeline.networks.backbone import Backbone
from pipeline.networks.device_shard import DeviceShard, local_device_shard
from pipeline.networks.probe import pictures, values
from pipeline.networks.runner import Runner
from pipeline.networks.spec import TIMM
from stores.catalog import STORED
from stores.errors import InputError
from stores.files import StrPath

if TYPE_CHECKING:
    from pipeline.decoding.decoder import Decoder

ROWS = 8
PIXEL_TOLERANCE = 1.0  # of 255, on a picture's average
BORDER_TOLERANCE = 2.0
FEATURE_TOLERANCE = 0.14  # of a row's length, which is a cosine of 0.99
# A cosine of 0.9995. Nothing else vouches for a timm model's precision, and the decoder needs some of the 0.999.
TIMM_TOLERANCE = 0.032


class WrongResult(Exception):
    """Raised when a decoder or a network runs but does not give the reference result."""


def check_decoder(device: torch.device, setup: Setup, decoder: "Decoder", full_batch: bool) -> None:
    """Raise unless the decoder gives Pillow's pixels for whole JPEGs, and refuses a cut one.

    Baseline files, progressive ones and the cut one make three batches, which builds each pipeline in turn.
    """
    files = {kind: data for kind, data in pictures.whole_jpegs().items() if setup.sends_to_dali(kind == "progressive")}
    first_kind = next(iter(files))
    baseline_files = sum(kind != "progressive" for kind in files)
    filler_rows = BATCH - baseline_files if full_batch else 0
    kinds = [first_kind] * filler_rows + list(files)  # by row

    with local_shard(device, replace(setup, shard_rows=len(kinds) + 1), decoder, None) as (shard, device_shard):
        shard.add([item_of(files[kind], setup) for kind in kinds])
        with _silencing_stderr():
            shard.add([item_of(pictures.cut_jpeg(files[first_kind]), setup)])

    if shard.items[-1].status == STORED:
        raise WrongResult("it took a cut JPEG for whole")
    for row, kind in enumerate(kinds):
        if shard.items[row].status != STORED or row in shard.decoded_here:
            raise WrongResult(f"it did not decode a whole {kind} JPEG")
    for row, (kind, data) in enumerate(files.items(), start=filler_rows):
        squares = pillow.resized(data, screen(data), setup.sides)
        for side, expected in zip(setup.sides, squares, strict=True):
            _compare_pixels(kind, device_shard.pictures[side][row].cpu().numpy(), expected)


def _compare_pixels(kind: str, found: np.ndarray, expected: np.ndarray) -> None:
    errors = np.abs(found.astype(int) - expected)
    border = np.concatenate([errors[0], errors[-1], errors[:, 0], errors[:, -1]])
    if errors.mean() > PIXEL_TOLERANCE or border.mean() > BORDER_TOLERANCE:
        raise WrongResult(
            f"a {kind} JPEG is off by {errors.mean():.1f} of 255, and by {border.mean():.1f} at its border"
        )


def check_networks(device: torch.device, setup: Setup, networks: Runner, weights: StrPath | None) -> None:
    """Raise unless the networks of `setup` match float32. They are all built-in networks, or all timm models."""
    are_timm = any(spec.architecture == TIMM for spec in setup.specs.values())
    files = pictures.for_timm_models() if are_timm else pictures.for_networks()
    compare = _compare_timm_model if are_timm else _compare_built_in
    with local_shard(device, replace(setup, shard_rows=ROWS), None, networks) as (shard, _):
        shard.add([item_of(data, setup) for data in files])
        for name, (_, arrays) in shard.compute().items():
            compare(name, networks.backbones[name], arrays, weights)


def _compare_built_in(name: str, backbone: Backbone, arrays: list[np.ndarray], weights: StrPath | None) -> None:
    expected = values.expected(backbone, weights)
    errors = np.linalg.norm(values.sketch(*arrays) - expected, axis=1)
    lengths = np.linalg.norm(expected, axis=1)
    if not np.all(errors <= FEATURE_TOLERANCE * lengths):  # written so that NaN fails
        raise WrongResult(f"{name} is off by {errors.sum() / lengths.sum():.0%}")


def _compare_timm_model(name: str, backbone: Backbone, arrays: list[np.ndarray], weights: StrPath | None) -> None:
    spec = replace(backbone.spec, weights_hash=backbone.weights_hash)
    found = values.flat_rows(arrays[0])
    expected = values.flat_rows(values.of_timm_model(spec, None if weights is None else os.fspath(weights)))
    if not np.isfinite(expected).all():
        raise InputError(f"{backbone.path} gives features that float16 cannot hold. Check that its training converged.")
    lengths = np.linalg.norm(expected, axis=1).clip(min=1e-12)
    errors = np.linalg.norm(found - expected, axis=1) / lengths
    error = np.sqrt(np.mean(errors**2))
    if not error <= TIMM_TOLERANCE:  # written so that NaN fails
        raise WrongResult(f"it is {error:.1%} off float32")


@contextmanager
def _silencing_stderr() -> Iterator[None]:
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
    """An item for a file's bytes, which needs every feature set of `setup`."""
    return item_in_memory(tuple(setup.specs), data)


@contextmanager
def local_shard(
    device: torch.device, setup: Setup, decoder: "Decoder | None", networks: Runner | None
) -> Iterator[tuple[Shard, DeviceShard]]:
    """A shard and its buffers on the device, in this process and not in a worker process."""
    with local_device_shard(device, setup, decoder, networks) as device_shard:
        yield device_shard.new_shard(), device_shard
