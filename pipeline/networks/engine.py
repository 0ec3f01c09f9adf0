"""Loading the decoder and the networks, each in the fastest form that passes the probe on this machine."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

import torch

from pipeline.decoding.shared import Setup
from pipeline.items import Job
from pipeline.networks.backbone import Backbone
from pipeline.networks.cpu import cpu_ops
from pipeline.networks.device import choose_device
from pipeline.networks.lane import Lane, Lanes
from pipeline.networks.ops import CudnnOps, Ops, TritonOps
from pipeline.networks.probe.checks import check_decoder, check_networks
from pipeline.networks.runner import Runner, out_of_memory_in_words
from stores.errors import Pool5Error

if TYPE_CHECKING:
    from pipeline.decoding.decoder import Decoder

T = TypeVar("T")
LARGE_JOB = 4096  # images; for fewer, CUDA graphs and more DALI pipelines take longer to make than they save
GPU_PIPELINES = 3  # so that the decoder has a batch queued while another is handed over
ON_THE_CPU = "Pillow and libjpeg on the CPU"


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


class Engine:
    """What a worker's lanes share. `notes` has a line for each fast part that it does without."""

    def __init__(self, job: Job, cores: int) -> None:
        self.device, words = choose_device(job.device)
        self.notes: list[str] = []
        self._job, self._cores = job, cores
        self._is_large_gpu_job = self.on_gpu and job.images >= LARGE_JOB
        if self.on_gpu:
            is_large = torch.cuda.get_device_properties(self.device).total_memory > 20e9
            self._batch, shard_rows = (256, 512) if is_large else (64, 256)
        else:  # a shard is what a crash can cost, so it stays well under a minute of work
            self._batch, shard_rows = 1, min(512, 32 * cores)
        plain = Setup(job.specs, shard_rows, dali=False, dali_progressive=False)

        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            with out_of_memory_in_words(), ThreadPoolExecutor(1) as beside:
                decoding = beside.submit(self._choose_decoder, plain)
                precision, self.networks = self._choose_networks(plain, decoding)
                undo.callback(self.networks.close)
                decoder_name, (self.setup, self.decoder) = decoding.result()
            self._undo = undo.pop_all()
        self.recipes = {name: backbone.recipe for name, backbone in self.networks.backbones.items()}
        self.computed_with = {"device": words, "decoder": decoder_name, "precision": precision}

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def open_lanes(self, common_memory: int) -> None:
        self._lanes = Lanes(self.device, self.setup, common_memory, self.decoder, self.networks)
        self._undo.callback(self._lanes.close)

    def lane(self, memory: int) -> Lane:
        return Lane(self._lanes, memory)

    def close(self) -> None:
        self._undo.close()

    def _first_that_passes(self, ways: Iterable[tuple[str, Callable[[], T]]]) -> tuple[str, T]:
        """Each way is a name, and a function that loads it and raises unless the probe passes."""
        failures = []
        for name, load in ways:
            try:
                with out_of_memory_in_words():
                    loaded = load()
            except (Pool5Error, MemoryError):
                raise  # such as wrong weights, which no other way would mend
            except Exception as error:
                cause = str(error).strip().partition("\n")[0][:200]
                failures.append(f"{name} ({cause or type(error).__name__})")
                continue
            if failures:
                self.notes.append(f"The start-up check failed for {failures[0]}. Going on with {name}.")
            return name, loaded
        remedy = "Try --device cpu." if self.on_gpu else "Check the installation, and the weights."
        raise Pool5Error(f"The start-up check failed for {', and for '.join(failures)}. {remedy}")

    def _choose_decoder(self, plain: Setup) -> tuple[str, tuple[Setup, "Decoder | None"]]:
        def load(setup: Setup) -> tuple[Setup, "Decoder | None"]:
            decoder, pipelines = None, GPU_PIPELINES if self._is_large_gpu_job else 1
            if setup.dali:
                from pipeline.decoding.decoder import Decoder

                decoder = Decoder(self.device, setup.sides, self._cores, pipelines)
                check_decoder(self.device, setup, decoder, full_batch=self._is_large_gpu_job)
            return setup, decoder

        setups = {}
        if has_dali() and self.on_gpu:
            setups["DALI on the GPU"] = replace(plain, dali=True, dali_progressive=True)
            setups["DALI on the GPU for baseline JPEGs"] = replace(plain, dali=True)
        elif has_dali():  # libjpeg decodes a progressive file as fast as DALI would, and checks it meanwhile
            setups["DALI on the CPU for baseline JPEGs"] = replace(plain, dali=True)
        setups[ON_THE_CPU] = plain
        return self._first_that_passes((name, partial(load, setup)) for name, setup in setups.items())

    def _choose_networks(self, plain: Setup, decoding: Future) -> tuple[str, Runner]:
        def load(ops: Ops, as_graphs: bool) -> tuple[str, Runner]:
            backbones = {
                name: Backbone(spec, ops, self._job.weights, self._batch) for name, spec in plain.specs.items()
            }
            if as_graphs:
                for backbone in backbones.values():
                    backbone.tune()
                decoding.result()  # while a graph is recorded, no other thread may wait for the whole GPU
                pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their memory
                for backbone in backbones.values():
                    backbone.capture(pool)
            if self.on_gpu:
                torch.cuda.synchronize()  # the weights came on another stream than the networks will use
            torch.set_num_threads(1)  # from here on every thread works alone
            networks = Runner(self.device, backbones, self._cores)
            try:
                check_networks(self.device, plain, networks, self._job.weights)
            except BaseException:
                networks.close()
                raise
            return ", ".join(dict.fromkeys(backbone.precision for backbone in backbones.values())), networks

        ways = [(f"{ops.name} in {ops.precision}", partial(load, ops, False)) for ops in self._kinds_of_ops()]
        if self._is_large_gpu_job:
            # If Triton is what fails, the graphs are kept, and the other way round.
            ways[:0] = [(f"{ops.name} in CUDA graphs", partial(load, ops, True)) for ops in self._kinds_of_ops()[:2]]
        return self._first_that_passes(ways)[1]

    def _kinds_of_ops(self) -> list[Ops]:
        """Fastest first."""
        if not self.on_gpu:
            return cpu_ops()
        halves = [kind(self.device, torch.float16) for kind in (TritonOps, CudnnOps, Ops)]
        return [*halves, Ops(self.device, torch.float32)]
