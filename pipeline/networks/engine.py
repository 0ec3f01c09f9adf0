"""The device's part of a shard: decode, run the networks, copy the features back."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from pipeline.decoding.decoder import Decoder
from pipeline.items import Item, Job
from pipeline.networks.backbone import Backbone, Outputs
from pipeline.networks.ops import ops_for
from stores.catalog import STORED
from stores.errors import InputError, Pool5Error

Features = dict[str, tuple[list[Item], list[np.ndarray]]]  # by set: its items, and their rows (and scales)


def choose_device(asked: str | None) -> tuple[torch.device, str]:
    """The device, and words that say which it is and why."""
    if asked == "cpu":
        return torch.device("cpu"), "CPU (as asked)"
    if torch.cuda.is_available():
        return torch.device(
            "cuda", 0
        ), f"{torch.cuda.get_device_name(0)} ({'as asked' if asked else 'a GPU was found'})"
    why = "torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA"
    if asked:
        raise InputError(f"--device cuda was asked for, but {why}. Check `nvidia-smi`, or use --device cpu.")
    return torch.device("cpu"), f"CPU ({why})"


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
        raise Pool5Error(
            "The GPU ran out of memory. Stop other jobs on it, or ask for fewer --features at a time, and run the "
            "same command again: it goes on from here."
        ) from error


class Engine:
    """Several threads call it at once, each with a shard. One more thread runs all their batches in turn."""

    def __init__(self, job: Job, neighbours: int = 0) -> None:
        """`neighbours` is the number of workers that share this host, if this is one."""
        self.device, words = choose_device(job.device)
        self.on_gpu = self.device.type == "cuda"
        cores = max(1, CPU_COUNT // max(1, neighbours))
        if neighbours:
            torch.set_num_threads(cores)  # Dask sets one thread
        if self.on_gpu:
            batch = 256 if torch.cuda.get_device_properties(0).total_memory > 20e9 else 64
            self.shard_rows, self.shards_at_once = 512, 6
        else:  # a shard is what a crash can cost, so it stays well under a minute of work
            batch = max(4, cores)
            self.shard_rows, self.shards_at_once = min(512, 32 * cores), 3
        ops = ops_for(self.device)
        self.decoder = Decoder(self.device, sorted({spec.side for spec in job.specs.values()}), cores)
        self._network_thread = ThreadPoolExecutor(1, "networks")
        self._local = threading.local()
        with _memory_errors(), ThreadPoolExecutor(1) as side:
            trial = side.submit(self.decoder.try_out)
            self.backbones = {name: Backbone(spec, ops, job.weights, batch) for name, spec in job.specs.items()}
            trial.result()
            if self.on_gpu:
                pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their memory
                for backbone in self.backbones.values():
                    backbone.capture(pool)
                torch.cuda.synchronize()
        # Shard threads score tags at once. With a BLAS team each, their spinning takes the cores that feed the GPU.
        self._blas = threadpool_limits(1 if self.on_gpu else None, "blas")
        self.recipes = {name: backbone.recipe for name, backbone in self.backbones.items()}
        precision = str(ops.dtype).removeprefix("torch.")
        self.computed_with = {"device": words, "decoder": self.decoder.name, "precision": precision}

    def abort(self) -> None:
        self.decoder.abort()

    def close(self) -> None:
        self._network_thread.shutdown()
        self.decoder.close()
        self.backbones.clear()
        self._blas.restore_original_limits()

    def _own_stream(self) -> AbstractContextManager:
        """This thread's own CUDA stream, so that its copies overlap the others' work."""
        if self.on_gpu and not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream()
        return torch.cuda.stream(self._local.stream) if self.on_gpu else nullcontext()

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)) if self.on_gpu else None

    def __call__(self, items: Sequence[Item], advance: Callable[[float], None]) -> Features:
        """`advance` hears of each share of the work that is done, and may raise to stop it."""
        with _memory_errors(), self._own_stream():
            pictures = self.decoder(items)
            sound = [row for row, item in enumerate(items) if item.status == STORED]
            rows = {name: some for name in self.backbones if (some := [r for r in sound if name in items[r].needs])}
            inputs = {}
            for name, some in rows.items():
                every = pictures[self.backbones[name].spec.side]
                inputs[name] = every if len(some) == len(items) else every[some]
            outputs, done = self._network_thread.submit(self._run, inputs, self._mark(), advance).result()
            if done is not None:
                done.synchronize()  # a copy that waited on the GPU would hold up those queued behind it
            host = {name: [t.to("cpu", non_blocking=True) for t in tensors] for name, tensors in outputs.items()}
            if copied := self._mark():  # those copies go to pinned memory, which torch reuses
                copied.synchronize()
        return {name: ([items[r] for r in rows[name]], [t.numpy() for t in host[name]]) for name in rows}

    def _run(
        self, inputs: dict[str, torch.Tensor], ready: torch.cuda.Event | None, advance: Callable[[float], None]
    ) -> tuple[dict[str, Outputs], torch.cuda.Event | None]:
        outputs, total = {}, sum(map(len, inputs.values()))
        with self._own_stream():
            if ready is not None:
                ready.wait()
            for name, pictures in inputs.items():
                backbone, whole = self.backbones[name], None
                for start in range(0, len(pictures), backbone.batch):
                    parts = backbone(pictures[start : start + backbone.batch])
                    whole = whole or tuple(
                        torch.empty(len(pictures), *p.shape[1:], dtype=p.dtype, device=p.device) for p in parts
                    )
                    for tensor, part in zip(whole, parts, strict=True):
                        tensor[start : start + len(part)] = part
                    advance(len(parts[0]) / total)
                outputs[name] = whole or ()
            return outputs, self._mark()
