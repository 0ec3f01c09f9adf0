"""Loading the decoder and the networks, each in the fastest form that passes the probe on this machine."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import torch

from pipeline.decoding.shared import Setup
from pipeline.networks.backbone import Backbone
from pipeline.networks.cpu import cpu_ops, float_cpu_ops
from pipeline.networks.device import choose_device
from pipeline.networks.lane import Lane, Lanes
from pipeline.networks.ops import CudnnOps, Ops, TritonOps
from pipeline.networks.probe.checks import check_decoder, check_networks
from pipeline.networks.runner import Runner, out_of_memory_in_words
from pipeline.networks.spec import MEAN, TIMM, Spec, networks_for
from stores.errors import Pool5Error
from stores.files import StrPath

if TYPE_CHECKING:
    from pipeline.decoding.decoder import Decoder

T = TypeVar("T")
LARGE_JOB = 4096  # images; for fewer, CUDA graphs and more DALI pipelines take longer to make than they save
FEWEST_ROWS = 32  # in a shard
GPU_PIPELINES = 3  # so that the decoder has a batch queued while another is handed over
ON_THE_CPU = "Pillow and libjpeg on the CPU"
USUAL_PIXELS = 224**2 + 299**2  # of an image's squares for all the built-in networks


class Request(Protocol):
    """What an engine is loaded for. A run's `Job` is one."""

    @property
    def specs(self) -> dict[str, Spec]: ...

    @property
    def device(self) -> str | None: ...

    @property
    def weights(self) -> StrPath | None: ...

    @property
    def images(self) -> int: ...


class Way(NamedTuple):
    """One way to run networks."""

    name: str
    ops: Ops
    as_graphs: bool


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


class Engine:
    """What a worker's lanes share. `notes` has a line for each fast part that it does without."""

    def __init__(self, job: Request, cores: int) -> None:
        self.device, words = choose_device(job.device)
        self.notes: list[str] = []
        self._job, self._cores = job, cores
        self._is_large_gpu_job = self.on_gpu and job.images >= LARGE_JOB
        if self.on_gpu:
            is_large = torch.cuda.get_device_properties(self.device).total_memory > 20e9
            self._batch, shard_rows = (256, 512) if is_large else (64, 256)
        else:  # a shard is what a crash can cost, so it stays well under a minute of work
            self._batch, shard_rows = 1, min(512, 32 * cores)
        pixels = sum(side**2 for side in {spec.side for spec in job.specs.values()})
        plain = Setup(job.specs, max(FEWEST_ROWS, _fewer_for(pixels, shard_rows)), dali=False, dali_progressive=False)

        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            with out_of_memory_in_words(), ThreadPoolExecutor(1) as beside:
                self.networks = Runner(self.device, {}, cores)
                undo.callback(self.networks.close)
                decoding = beside.submit(self._choose_decoder, plain)
                self._load_networks(plain, decoding)
                decoder_name, (self.setup, self.decoder) = decoding.result()
            torch.set_num_threads(1)  # from here on every thread works alone
            self._undo = undo.pop_all()
        backbones = self.networks.backbones
        self.recipes = {
            name: replace(spec, weights_hash=backbones[name.removesuffix(MEAN)].weights_hash).recipe()
            for name, spec in job.specs.items()
        }
        precision = ", ".join(dict.fromkeys(backbone.precision for backbone in backbones.values()))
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

    def _load_networks(self, plain: Setup, decoding: Future) -> None:
        """Each timm model has its own ways, so that one which needs float32 or records no graph slows no other."""
        networks = networks_for(plain.specs)
        if built_in := {name: spec for name, spec in networks.items() if spec.architecture != TIMM}:
            self._load_first_way(replace(plain, specs=built_in), self._built_in_ways(), decoding)
        for name, spec in networks.items():
            if spec.architecture == TIMM:
                self._load_first_way(replace(plain, specs={name: spec}), self._timm_ways(name), decoding)

    def _load_first_way(self, setup: Setup, ways: list[Way], decoding: Future) -> None:
        def load(ops: Ops, as_graphs: bool) -> None:
            for name in setup.specs:
                self.networks.backbones.pop(name, None)  # of a way that failed
            backbones = {
                name: Backbone(spec, ops, self._job.weights, self._batch_for(spec))
                for name, spec in setup.specs.items()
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
            self.networks.backbones.update(backbones)
            check_networks(self.device, setup, self.networks, self._job.weights)

        self._first_that_passes((way.name, partial(load, way.ops, way.as_graphs)) for way in ways)

    def _batch_for(self, spec: Spec) -> int:
        """A timm model may be far larger than the built-in ones, and may take larger pictures."""
        if spec.architecture != TIMM:
            return self._batch
        return max(1, _fewer_for(spec.side**2, self._batch // 2))

    def _built_in_ways(self) -> list[Way]:
        """Fastest first."""
        halves = [kind(self.device, torch.float16) for kind in (TritonOps, CudnnOps, Ops)]
        kinds = [*halves, Ops(self.device, torch.float32)] if self.on_gpu else cpu_ops()
        # If Triton is what fails, the graphs are kept, and the other way round.
        graphs = [Way(f"{ops.name} in CUDA graphs", ops, True) for ops in kinds[:2] if self._is_large_gpu_job]
        return graphs + [Way(f"{ops.name} in {ops.precision}", ops, False) for ops in kinds]

    def _timm_ways(self, name: str) -> list[Way]:
        kinds = [Ops(self.device, torch.float16), Ops(self.device, torch.float32)] if self.on_gpu else float_cpu_ops()
        ways = []
        for ops in kinds:
            if self._is_large_gpu_job:
                ways.append(Way(f"{name} in {ops.precision} as a CUDA graph", ops, True))
            ways.append(Way(f"{name} in {ops.precision} on {ops.name}", ops, False))
        return ways


def _fewer_for(pixels: int, pictures: int) -> int:
    """`pictures`, halved until those of this size take about the memory that they would at the built-in sizes."""
    while pixels > USUAL_PIXELS and pictures > 1:
        pixels, pictures = pixels // 2, pictures // 2
    return pictures
