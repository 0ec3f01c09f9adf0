"""Runs the networks over a shard's pictures, batch by batch."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.networks.backbone import Backbone, Outputs, region_means
from pipeline.networks.spec import MEAN
from pipeline.networks.streams import Event, Stream, upload, wait_for_stream
from stores.errors import Pool5Error


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn torch's and DALI's errors for a full GPU into one that names the remedy."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
        raise Pool5Error(
            "The GPU ran out of memory. Stop other jobs on it, or ask for fewer --features at a time, and run the "
            "same command again: it goes on from here."
        ) from error


class Batch(NamedTuple):
    """The rows of a shard that go through one network in one call."""

    backbone: Backbone
    rows: Tensor
    selections: dict[str, Tensor | None]  # by set: the positions in `rows` that it needs, or None for all


class Runner:
    """Computes features on its own threads. Several threads may call it at once, each with a shard.

    On a GPU one thread queues all batches in turn. On a CPU each core has a thread and its own batch, so that no core
    waits for another at every layer.
    """

    def __init__(self, device: torch.device, backbones: dict[str, Backbone], cores: int) -> None:
        """A backbone serves the set of its name, and that set's mean."""
        self.backbones = backbones
        self._device = device
        self._threads = _single_core_threads(1 if device.type == "cuda" else cores)
        self._stream = Stream(device)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.backbones = {}  # their memory goes now, whoever still holds this runner

    def __call__(
        self,
        pictures: dict[int, Tensor],
        rows: dict[str, np.ndarray],
        out: dict[str, list[np.ndarray]],
        advance: Callable[[float], None],
    ) -> None:
        """Compute each set's ascending `rows` of `pictures`, which are by side, into the start of its arrays in `out`.

        `advance` is called after each batch with its share of the work.
        """
        batches = [batch for network in self.backbones for batch in self._batches(network, rows)]
        pictures_ready = Event(self._device)
        futures = [self._threads.submit(self._run, batch, pictures, pictures_ready) for batch in batches]
        total_rows = sum(len(batch.rows) for batch in batches)
        filled = dict.fromkeys(rows, 0)
        try:
            for batch, future in zip(batches, futures, strict=True):
                features, computed = future.result()
                computed.wait()  # a copy that waited on the GPU would hold up those queued behind it
                for name, outputs in features.items():
                    _copy_rows(outputs, out[name], start=filled[name])
                    filled[name] += len(outputs[0])
                advance(len(batch.rows) / total_rows)
        finally:
            for future in futures:
                future.cancel()
            wait_for_stream(self._device)

    def _batches(self, network: str, rows: dict[str, np.ndarray]) -> Iterator[Batch]:
        """One pass over the pictures that this network's set, or its mean, or both need."""
        wanted = {name: rows[name] for name in (network, network + MEAN) if name in rows}
        if not wanted:
            return
        backbone = self.backbones[network]
        union = np.unique(np.concatenate(list(wanted.values())))
        union_on_device = upload(union, self._device)
        masks = {name: np.isin(union, set_rows) for name, set_rows in wanted.items()}
        for start in range(0, len(union), backbone.batch):
            part = slice(start, start + backbone.batch)
            selections = {name: self._selection(mask[part]) for name, mask in masks.items()}
            yield Batch(backbone, union_on_device[part], selections)

    def _selection(self, mask: np.ndarray) -> Tensor | None:
        return None if mask.all() else upload(np.flatnonzero(mask), self._device)

    def _run(self, batch: Batch, pictures: dict[int, Tensor], ready: Event) -> tuple[dict[str, Outputs], Event]:
        """The batch's features by set, and the event after which they are computed."""
        with self._stream.current():
            ready.hold_stream()
            squares = pictures[batch.backbone.spec.side]
            outputs = batch.backbone(squares.index_select(0, batch.rows))
            features = {}
            for name, selection in batch.selections.items():
                selected = outputs
                if selection is not None:
                    selected = tuple(output.index_select(0, selection) for output in outputs)
                features[name] = (region_means(*selected),) if name.endswith(MEAN) else selected
            return features, Event(self._device)


def _copy_rows(outputs: Outputs, arrays: list[np.ndarray], start: int) -> None:
    for output, array in zip(outputs, arrays, strict=True):
        torch.from_numpy(array[start : start + len(output)]).copy_(output, non_blocking=True)


def _single_core_threads(count: int) -> ThreadPoolExecutor:
    """A pool in whose threads torch uses one core each."""
    all_started = Barrier(count, timeout=60)

    def use_one_core() -> None:
        torch.get_num_threads()  # a thread's first call of this resets its number, so that must not come later
        torch.set_num_threads(1)
        all_started.wait()

    threads = ThreadPoolExecutor(count, "networks")
    # All start now, as each also sets the number that the process's later threads begin with.
    starts = [threads.submit(use_one_core) for _ in range(count)]
    for start in starts:
        start.result()
    return threads
