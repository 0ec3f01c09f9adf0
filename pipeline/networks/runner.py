"""Running the networks over a shard's pictures."""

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
from pipeline.networks.streams import Mark, Stream, upload, wait_for_stream
from stores.errors import Pool5Error


@contextmanager
def out_of_memory_in_words() -> Iterator[None]:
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
    """Some of a shard's pictures on their way through one network."""

    backbone: Backbone
    rows: Tensor
    places: dict[str, Tensor | None]  # by set: which of these rows it needs, or None for all


def _work_alone(all_started: Barrier) -> None:
    torch.get_num_threads()  # a thread's first question resets its number, so that must not come later
    torch.set_num_threads(1)
    all_started.wait()


class Runner:
    """Several threads call it at once, each with a shard. On a GPU one more thread queues all their batches in turn.

    On a CPU each core has a thread and its own batch, so that no core waits for another at every layer.
    """

    def __init__(self, device: torch.device, backbones: dict[str, Backbone], cores: int) -> None:
        """A backbone serves the set of its name, and that set's mean."""
        self.backbones, self._device = backbones, device
        count = 1 if device.type == "cuda" else cores
        self._threads, all_started = ThreadPoolExecutor(count, "networks"), Barrier(count, timeout=60)
        # All start now, as each also sets the number that the process's later threads begin with.
        for start in [self._threads.submit(_work_alone, all_started) for _ in range(count)]:
            start.result()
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
        """Put each set's features of its ascending `rows` at the front of `out`. `advance` hears of each share done."""
        work = [batch for name in self.backbones for batch in self._batches(name, rows)]
        ready = Mark(self._device)
        futures = [self._threads.submit(self._run, batch, pictures, ready) for batch in work]
        total, filled = sum(len(batch.rows) for batch in work), dict.fromkeys(rows, 0)
        try:
            for batch, future in zip(work, futures, strict=True):
                sets, done = future.result()
                done.wait()  # a copy that waited on the GPU would hold up those queued behind it
                for name, outputs in sets.items():
                    start, end = filled[name], filled[name] + len(outputs[0])
                    for array, output in zip(out[name], outputs, strict=True):
                        torch.from_numpy(array[start:end]).copy_(output, non_blocking=True)
                    filled[name] = end
                advance(len(batch.rows) / total)
        finally:
            for future in futures:
                future.cancel()
            wait_for_stream(self._device)

    def _batches(self, network: str, rows: dict[str, np.ndarray]) -> Iterator[Batch]:
        """One pass over the pictures that this network's set, or its mean, or both need."""
        wanted = {name: rows[name] for name in (network, network + MEAN) if name in rows}
        if not wanted:
            return
        backbone, union = self.backbones[network], np.unique(np.concatenate(list(wanted.values())))
        on_device = upload(union, self._device)
        masks = {name: np.isin(union, some) for name, some in wanted.items()}
        for start in range(0, len(union), backbone.batch):
            part = slice(start, start + backbone.batch)
            places = {
                name: None if mask[part].all() else upload(np.flatnonzero(mask[part]), self._device)
                for name, mask in masks.items()
            }
            yield Batch(backbone, on_device[part], places)

    def _run(self, batch: Batch, pictures: dict[int, Tensor], ready: Mark) -> tuple[dict[str, Outputs], Mark]:
        with self._stream.current():
            ready.hold_stream()
            outputs = batch.backbone(pictures[batch.backbone.spec.side].index_select(0, batch.rows))
            sets = {}
            for name, places in batch.places.items():
                some = outputs if places is None else tuple(output.index_select(0, places) for output in outputs)
                sets[name] = (region_means(*some),) if name.endswith(MEAN) else some
            return sets, Mark(self._device)
