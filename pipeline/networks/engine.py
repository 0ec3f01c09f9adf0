"""Loads the decoder and the networks, each in the fastest form that passes the start-up check on this machine."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import torch

from pipeline.decoding.shared import Setup
from pipeline.networks.backbone import Backbone
from pipeline.networks.device import choose_device
from pipeline.networks.device_shard import DeviceResources, DeviceShard
from pipeline.networks.fallback import Loaded, first_that_loads
from pipeline.networks.ops.choice import cpu_ops, float_cpu_ops
from pipeline.networks.ops.gpu import CudnnOps, TritonOps
from pipeline.networks.ops.plain import Ops
from pipeline.networks.probe.checks import check_decoder, check_networks
from pipeline.networks.runner import Runner, explaining_out_of_memory
from pipeline.networks.spec import MEAN, TIMM, Spec, networks_for
from stores.files import StrPath

if TYPE_CHECKING:
    from pipeline.decoding.decoder import Decoder

T = TypeVar("T")
LARGE_JOB = 4096  # images; for fewer, CUDA graphs and more DALI pipelines take longer to make than they save
LARGE_GPU_BYTES = 20e9
FEWEST_ROWS = 32  # in a shard
GPU_PIPELINES = 3  # so that the decoder has a batch queued while another is handed over
USUAL_PIXELS = 224**2 + 299**2  # of an image's squares for all the built-in networks


class Request(Protocol):
    """What an engine needs to know in order to load. A run's `Job` has these fields."""

    @property
    def specs(self) -> dict[str, Spec]: ...

    @property
    def device(self) -> str | None: ...

    @property
    def weights(self) -> StrPath | None: ...

    @property
    def images(self) -> int: ...


class Variant(NamedTuple):
    """One way to run networks: with which operations, and whether as CUDA graphs."""

    name: str
    ops: Ops
    as_graphs: bool


class Decoding(NamedTuple):
    """The chosen decoder, which is None where Pillow decodes everything, and the setup that goes with it."""

    setup: Setup
    decoder: "Decoder | None"


class Engine:
    """Holds a process's loaded decoder and networks. `notes` has a line for each fast part that failed its check."""

    def __init__(self, job: Request, cores: int) -> None:
        self.device, device_description = choose_device(job.device)
        self.notes: list[str] = []
        self._job = job
        self._cores = cores
        self._is_large_gpu_job = self.on_gpu and job.images >= LARGE_JOB
        self._batch, shard_rows = self._batch_and_shard_rows()
        without_dali = Setup(job.specs, shard_rows, dali=False, dali_progressive=False)

        with ExitStack() as cleanup:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            with explaining_out_of_memory(), ThreadPoolExecutor(1) as background:
                self.networks = Runner(self.device, {}, cores)
                cleanup.callback(self.networks.close)
                loading_decoder = background.submit(self._choose_decoder, without_dali)
                self._load_networks(without_dali, loading_decoder)
                decoding = loading_decoder.result()
            torch.set_num_threads(1)  # from here on every thread works alone
            self._cleanup = cleanup.pop_all()
        self.setup, self.decoder = decoding.value

        backbones = self.networks.backbones
        self.recipes = {}
        for name, spec in job.specs.items():
            backbone = backbones[name.removesuffix(MEAN)]
            self.recipes[name] = replace(spec, weights_hash=backbone.weights_hash).recipe()
        precisions = dict.fromkeys(backbone.precision for backbone in backbones.values())
        self.computed_with = {
            "device": device_description,
            "decoder": decoding.name,
            "precision": ", ".join(precisions),
        }

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def open_feature_slots(self, common_memory: int) -> None:
        """Map the memory that features are returned in, which all worker processes share."""
        self._resources = DeviceResources(self.device, self.setup, common_memory, self.decoder, self.networks)
        self._cleanup.callback(self._resources.close)

    def device_shard(self, memory: int) -> DeviceShard:
        """The device's buffers for the worker process that owns `memory`. Call `open_feature_slots` first."""
        return DeviceShard(self._resources, memory)

    def close(self) -> None:
        self._cleanup.close()

    def _batch_and_shard_rows(self) -> tuple[int, int]:
        if not self.on_gpu:
            batch = 1
            shard_rows = min(512, 32 * self._cores)  # a crash can cost a shard, so it stays well under a minute of work
        elif torch.cuda.get_device_properties(self.device).total_memory > LARGE_GPU_BYTES:
            batch = 256
            shard_rows = 512
        else:
            batch = 64
            shard_rows = 256
        sides = {spec.side for spec in self._job.specs.values()}
        pixels = sum(side**2 for side in sides)
        return batch, max(FEWEST_ROWS, _pictures_that_fit(pixels, shard_rows))

    def _batch_for(self, spec: Spec) -> int:
        """A timm model may be far larger than the built-in ones, and may take larger pictures."""
        if spec.architecture != TIMM:
            return self._batch
        return max(1, _pictures_that_fit(spec.side**2, self._batch // 2))

    def _first_that_loads(self, loaders: Mapping[str, Callable[[], T]]) -> Loaded[T]:
        remedy = "Try --device cpu." if self.on_gpu else "Check the installation, and the weights."
        loaded = first_that_loads(loaders, remedy)
        self.notes.extend(loaded.notes)
        return loaded

    def _choose_decoder(self, without_dali: Setup) -> Loaded[Decoding]:
        setups = {}
        has_dali = find_spec("nvidia") and find_spec("nvidia.dali")
        if has_dali and self.on_gpu:
            setups["DALI on the GPU"] = replace(without_dali, dali=True, dali_progressive=True)
            setups["DALI on the GPU for baseline JPEGs"] = replace(without_dali, dali=True)
        elif has_dali:  # libjpeg decodes a progressive file as fast as DALI would, and checks it meanwhile
            setups["DALI on the CPU for baseline JPEGs"] = replace(without_dali, dali=True)
        setups["Pillow and libjpeg on the CPU"] = without_dali
        return self._first_that_loads({name: partial(self._load_decoder, setup) for name, setup in setups.items()})

    def _load_decoder(self, setup: Setup) -> Decoding:
        if not setup.dali:
            return Decoding(setup, None)
        from pipeline.decoding.decoder import Decoder

        pipelines = GPU_PIPELINES if self._is_large_gpu_job else 1
        decoder = Decoder(self.device, setup.sides, self._cores, pipelines)
        check_decoder(self.device, setup, decoder, full_batch=self._is_large_gpu_job)
        return Decoding(setup, decoder)

    def _load_networks(self, setup: Setup, loading_decoder: Future) -> None:
        """Each timm model is tried alone, so that one which needs float32 or records no graph slows no other."""

        def load_group(specs: dict[str, Spec], variants: list[Variant]) -> None:
            load = partial(self._load_variant, replace(setup, specs=specs), loading_decoder)
            self._first_that_loads({variant.name: partial(load, variant) for variant in variants})

        networks = networks_for(setup.specs)
        built_in = {name: spec for name, spec in networks.items() if spec.architecture != TIMM}
        if built_in:
            load_group(built_in, self._built_in_variants())
        for name, spec in networks.items():
            if spec.architecture == TIMM:
                load_group({name: spec}, self._timm_variants(name))

    def _load_variant(self, setup: Setup, loading_decoder: Future, variant: Variant) -> None:
        """Give the runner the networks of `setup`, and raise unless they pass the start-up check."""
        for name in setup.specs:
            self.networks.backbones.pop(name, None)  # frees the memory of a variant that failed
        backbones = {
            name: Backbone(spec, variant.ops, self._job.weights, self._batch_for(spec))
            for name, spec in setup.specs.items()
        }
        if variant.as_graphs:
            for backbone in backbones.values():
                backbone.tune()
            loading_decoder.result()  # while a graph is recorded, no other thread may wait for the whole GPU
            pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their memory
            for backbone in backbones.values():
                backbone.capture(pool)
        if self.on_gpu:
            torch.cuda.synchronize()  # the weights came on another stream than the networks will use
        self.networks.backbones.update(backbones)
        check_networks(self.device, setup, self.networks, self._job.weights)

    def _built_in_variants(self) -> list[Variant]:
        """The variants to try for the built-in networks, fastest first."""
        if not self.on_gpu:
            return [_without_graphs(ops) for ops in cpu_ops()]
        fused = [TritonOps(self.device, torch.float16), CudnnOps(self.device, torch.float16)]
        variants = []
        if self._is_large_gpu_job:  # if Triton is what fails, the graphs are kept, and the other way round
            variants += [Variant(f"{ops.name} in CUDA graphs", ops, as_graphs=True) for ops in fused]
        return variants + [_without_graphs(ops) for ops in fused + self._plain_gpu_ops()]

    def _timm_variants(self, name: str) -> list[Variant]:
        """The variants to try for one timm model, fastest first."""
        choices = self._plain_gpu_ops() if self.on_gpu else float_cpu_ops()
        variants = []
        for ops in choices:
            if self._is_large_gpu_job:
                variants.append(Variant(f"{name} in {ops.precision} as a CUDA graph", ops, as_graphs=True))
            variants.append(Variant(f"{name} in {ops.precision} on {ops.name}", ops, as_graphs=False))
        return variants

    def _plain_gpu_ops(self) -> list[Ops]:
        return [Ops(self.device, torch.float16), Ops(self.device, torch.float32)]


def _without_graphs(ops: Ops) -> Variant:
    return Variant(f"{ops.name} in {ops.precision}", ops, as_graphs=False)


def _pictures_that_fit(pixels: int, pictures: int) -> int:
    """`pictures`, halved until those of this size take about the memory that they would at the built-in sizes."""
    while pixels > USUAL_PIXELS and pictures > 1:
        pixels //= 2
        pictures //= 2
    return pictures
