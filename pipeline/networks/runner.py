"""Running the networks over a shard's pictures."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from pipeline.networks.backbone import Backbone, Outputs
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


class Runner:
    """Several threads call it at once, each with a shard. On a GPU one more thread queues all their batches in turn.

    On a CPU each core has a thread and its own batch, so that no core waits for another at every layer.
    """

    def __init__(self, device: torch.device, backbones: dict[str, Backbone], cores: int) -> None:
        self.backbones, self._device = backbones, device
        self._threads = ThreadPoolExecutor(
            1 if device.type == "cuda" else cores, "networks", torch.set_num_threads, (1,)
        )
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
        """Put each set's features of its `rows` at the front of `out`. `advance` hears of each share that is done."""
        batches: list[tuple[str, int, Future]] = []
        total = sum(map(len, rows.values()))
        places = {name: upload(some, self._device) for name, some in rows.items()}
        ready = Mark(self._device)
        for name, some in places.items():
            backbone = self.backbones[name]
            for start in range(0, len(some), backbone.batch):
                work = backbone, pictures[backbone.spec.side], some[start : start + backbone.batch], ready
                batches.append((name, start, self._threads.submit(self._run, *work)))
        try:
            for name, start, future in batches:
                outputs, done = future.result()
                done.wait()  # a copy that waited on the GPU would hold up those queued behind it
                for array, output in zip(out[name], outputs, strict=True):
                    torch.from_numpy(array[start : start + len(output)]).copy_(output, non_blocking=True)
                advance(len(outputs[0]) / total)
        finally:
            for _, _, future in batches:
                future.cancel()
            wait_for_stream(self._device)

    def _run(self, backbone: Backbone, pictures: Tensor, rows: Tensor, ready: Mark) -> tuple[Outputs, Mark]:
        with self._stream.current():
            ready.hold_stream()
            return backbone(pictures.index_select(0, rows)), Mark(self._device)
