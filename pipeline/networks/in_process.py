"""Runs the decoder and the networks in the caller's own process, with no worker processes, as `embed` needs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from pipeline.decoding.shard import Shard
from pipeline.execution.cores import own_cores
from pipeline.networks.device_shard import local_device_shard
from pipeline.networks.digest import version_of
from pipeline.networks.engine import Engine
from pipeline.networks.spec import Spec


@dataclass(frozen=True)
class EngineRequest:
    """Says which networks to load, on which device and from where."""

    specs: dict[str, Spec]
    device: str | None
    weights: Path | None
    images: int = 1  # too few for CUDA graphs, which would pad every call to a full batch


class InProcessEngine:
    """An engine that stays loaded between calls, and takes one shard at a time."""

    def __init__(self, request: EngineRequest) -> None:
        with ExitStack() as cleanup, _keeping_thread_count():
            engine = cleanup.enter_context(closing(Engine(request, own_cores())))
            self.setup = engine.setup
            self._device_shard = cleanup.enter_context(
                local_device_shard(engine.device, engine.setup, engine.decoder, engine.networks)
            )
            self._versions = {network.path: network.version for network in engine.networks.backbones.values()}
            self._cleanup = cleanup.pop_all()
        for note in engine.notes:
            logging.getLogger("pool5").info(note)

    def is_outdated(self) -> bool:
        """Whether a file of weights has been written again since it was loaded."""
        return any(path.exists() and version_of(path) != version for path, version in self._versions.items())

    @contextmanager
    def shard(self) -> Iterator[Shard]:
        """An empty shard, whose features last until the block ends."""
        try:
            yield self._device_shard.new_shard()
        finally:
            self._device_shard.release()

    def close(self) -> None:
        with _keeping_thread_count():
            self._cleanup.close()


@contextmanager
def _keeping_thread_count() -> Iterator[None]:
    """An engine sets torch to one thread, and the caller may have a model of its own to run."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
