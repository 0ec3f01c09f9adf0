"""The code that only a GPU takes, as far as it can be run without one."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest
import torch

from pipeline.decoding import dali, proof
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.shared import Setup
from pipeline.networks.backbone import Backbone
from pipeline.networks.ops.gpu import CudnnOps, TritonOps
from pipeline.networks.ops.plain import Ops
from pipeline.networks.probe import pictures
from pipeline.networks.probe.checks import item_of, local_shard
from pipeline.networks.runner import Runner
from pipeline.networks.timm_models import model
from pipeline.specs import SPECS, choose
from tests.pipeline.networks import fake_gpu
from tests.pipeline.networks.fake_gpu import DEVICE
from tests.pipeline.networks.own_models import save_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU's tests run instead")
SETS = {"vgg16": replace(SPECS["vgg16"], dtype="uint8"), "resnet50": SPECS["resnet50"], "siglip": SPECS["siglip"]}
SETUP = Setup(SETS, 8, dali=True, dali_progressive=True)


@pytest.fixture
def cuda(monkeypatch):
    with ExitStack() as stack:
        yield fake_gpu.install(monkeypatch, stack)


def test_dalis_graph_for_a_gpu_is_valid_and_keeps_the_pictures_there():
    pipeline = dali.define(torch.device("cuda"), [224, 299], 4)  # with a number, DALI would look for the driver
    assert pipeline.serialize()  # which checks every operator and argument against DALI's schemas
    assert [output.device for output in pipeline._graph_out] == ["gpu"] * 7


def stand_in_for_dali(self, jpegs, entries):
    shapes = [(proof.STRIP_WIDTH, 3), (224, 226, 3), (226, 3), (226, 3)]
    return [torch.empty(len(entries), *shape, dtype=torch.uint8, device=DEVICE) for shape in shapes]


def test_a_batch_is_mended_turned_and_scattered_with_one_wait(cuda, monkeypatch):
    monkeypatch.setattr(dali.Dali, "__call__", stand_in_for_dali)
    baseline = [data for kind, data in pictures.whole_jpegs().items() if kind != "progressive"]
    with local_shard(DEVICE, SETUP, Decoder(DEVICE, [224], 4), None) as (shard, device_shard):
        shard.add([item_of(data, SETUP) for data in baseline])
        assert device_shard.pictures[224].device == DEVICE
    assert cuda.waits == [] and cuda.Event.return_value.synchronize.call_count == 1
    assert shard.decoded_here == [0, 1, 2, 3]  # no number can be seen in these strips, so the CPU took over


@pytest.mark.parametrize("as_graphs", [False, True])
@pytest.mark.parametrize("kind", [TritonOps, CudnnOps, Ops])
def test_the_networks_run_and_their_features_come_back_to_pinned_memory(
    kind, as_graphs, cuda, tiny_weights, monkeypatch
):
    for kernel in ("_max_pool", "_add_norm"):  # test_kernels.py interprets and compiles these
        monkeypatch.setattr(f"pipeline.networks.ops.kernels.{kernel}", MagicMock())
    backbones = {name: Backbone(spec, kind(DEVICE, torch.float16), tiny_weights, 2) for name, spec in SETS.items()}
    for backbone in backbones.values() if as_graphs else ():
        backbone.tune()
        backbone.capture(None)
    cuda.waits.clear()
    setup = replace(SETUP, dali=False)
    with local_shard(DEVICE, setup, None, Runner(DEVICE, backbones, 4)) as (shard, _):
        shard.add([item_of(data, setup) for data in list(pictures.whole_jpegs().values())[:3]])
        features = shard.compute()
    assert {name: arrays[0].shape[1:] for name, (_, arrays) in features.items()} == {
        name: spec.shape for name, spec in SETS.items()
    }
    assert cuda.waits == [] and cuda.CUDAGraph.return_value.replay.call_count == (6 if as_graphs else 0)
    assert cuda.cudart().cudaHostRegister.call_count == cuda.cudart().cudaHostUnregister.call_count == 4


@pytest.fixture
def own_sets(tmp_path):
    """Their specs and their model, which timm cannot build from fake tensors."""
    specs = choose(f"mine={save_model(tmp_path)}:map,mine-mean", None, {})
    return specs, model._created(specs["mine"]).eval()


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_timm_model_and_its_mean_run_with_no_wait(as_graph, own_sets, cuda, monkeypatch):
    specs, network = own_sets
    for module in network.modules():
        for name, tensor in module.named_parameters(recurse=False):
            module._parameters[name] = torch.empty(tensor.shape, dtype=torch.float16, device=DEVICE)
    monkeypatch.setattr(network, "to", Mock())  # nor can torch move a module onto them
    monkeypatch.setattr(model, "_loaded", lambda spec, weights: network)
    backbone = Backbone(specs["mine"], Ops(DEVICE, torch.float16), None, 2)
    if as_graph:
        backbone.tune()
        backbone.capture(None)
    cuda.waits.clear()
    setup = Setup(specs, 8, dali=False, dali_progressive=False)
    items = [item_of(data, setup) for data in pictures.for_timm_models()]
    items[1].needs = ("mine",)
    with local_shard(DEVICE, setup, None, Runner(DEVICE, {"mine": backbone}, 4)) as (shard, _):
        shard.add(items)
        shapes = {name: arrays[0].shape for name, (_, arrays) in shard.compute().items()}
    assert shapes == {"mine": (4, 2, 2, 64), "mine-mean": (3, 64)} and cuda.waits == []


def test_dalis_outputs_are_copied_on_torchs_stream_with_no_wait(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: Mock(cuda_stream=7))
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda self: 64)
    output = MagicMock(**{"__len__.return_value": 2})
    output[0].shape.return_value = [5, 3]
    assert dali.Dali(DEVICE, [224], 1)._copy(output).shape == (2, 5, 3)
    (_, stream), options = output.copy_to_external.call_args
    assert (stream.value, options) == (7, {"non_blocking": True})
