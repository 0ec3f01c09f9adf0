"""Each fast part is made to fail, or to be wrong, and the run must still be right."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.reference import cosines
from pipeline.decoding import dali, decoder, proof
from pipeline.items import Job
from pipeline.networks import engine
from pipeline.networks.backbone import Backbone
from pipeline.networks.in_process import EngineRequest
from pipeline.networks.ops.gpu import CudnnOps, TritonOps
from pipeline.networks.ops.onednn import OneDnnOps
from pipeline.networks.ops.plain import Ops
from pipeline.networks.probe import pictures, values
from pipeline.specs import SPECS, choose
from stores import FeatureStore, Pool5Error
from tests.pipeline.networks.own_models import save_model
from tests.pipeline.pictures import assert_same, jpeg, write

NAMES = [f"{number}.jpg" for number in range(6)]
CPU = torch.device("cpu")


def broken(*arguments, **options):
    raise RuntimeError("it broke\nat length")


def blue_for_red(*arguments, real=decoder._with_pillows_border):
    return real(*arguments).flip(-1)


def not_mended(framed, *arguments):
    return framed[:, :, 1:-1]


def skipping_pixels(*arguments, real=dali.fn.resize, **options):
    return real(*arguments, **options | {"antialias": False})


def never_proved(strips, files):
    return np.zeros(len(files), bool)


def always_proved(strips, files):
    return np.ones(len(files), bool)


def too_faint(self, x, size, padding):
    return Ops.max_pool(self, x, size, padding) * 0.5


@pytest.fixture
def load(tiny_weights):
    def load(images=1):
        job = Job("", None, {"resnet50": SPECS["resnet50"]}, "cpu", tiny_weights, (), images)
        with closing(engine.Engine(job, 2)) as loaded:
            return loaded

    return load


@pytest.fixture
def as_if_gpu(monkeypatch):
    """The engine takes a GPU's ways in their order, each on the CPU, where Triton and cuDNN fail by themselves."""
    monkeypatch.setattr(engine.Engine, "on_gpu", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=8e9))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(Backbone, "tune", lambda self: None)


def test_a_sound_machine_keeps_every_fast_part_and_hears_nothing(extract, crawl, device, capfd):
    extract(crawl, features=None, device=device, quiet=False)
    lines = capfd.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == ["Files", "Device:"]
    assert "DALI" in lines[1]


def test_a_run_without_dali_keeps_and_refuses_the_same_files(extract, crawl, tmp_path, monkeypatch, capfd):
    write(crawl, {"cut.jpg": pictures.cut_jpeg(jpeg(7))})
    expected = FeatureStore(extract(crawl, store=tmp_path / "dali").store).features("resnet50", NAMES)
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    run = extract(crawl, quiet=False)
    assert (run.stored, run.set_aside) == (6, 1) and "DALI" not in capfd.readouterr().err
    assert cosines(FeatureStore(run.store).features("resnet50", NAMES), expected).min() > 0.9999


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (dali.Dali, "_build", broken, "(it broke)"),
        (dali, "feed", broken, "did not decode a whole 4:2:0 JPEG"),
        (decoder, "_with_pillows_border", blue_for_red, "JPEG is off by"),
        (decoder, "_with_pillows_border", not_mended, "JPEG is off by"),
        (dali.fn, "resize", skipping_pixels, "JPEG is off by"),
        (proof, "shows_number", never_proved, "did not decode a whole"),
        (proof, "shows_number", always_proved, "took a cut JPEG for whole"),
    ],
)
def test_a_decoder_that_fails_gives_way_to_the_cpus(owner, name, fault, cause, load, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    loaded = load()
    (note,) = loaded.notes
    assert cause in note and note.endswith("Going on with Pillow and libjpeg on the CPU.") and not loaded.setup.dali


@pytest.mark.parametrize("fault", [broken, too_faint])
def test_a_run_without_its_fast_parts_says_so_and_gives_the_same_features(
    fault, extract, crawl, tmp_path, monkeypatch, capfd
):
    expected = FeatureStore(extract(crawl, store=tmp_path / "sound").store).features("resnet50", NAMES)
    monkeypatch.setattr(dali.Dali, "_build", broken)
    monkeypatch.setattr(OneDnnOps, "max_pool", fault)
    found = FeatureStore(extract(crawl, quiet=False).store).features("resnet50", NAMES)
    np.testing.assert_allclose(found, expected, atol=0.03 * expected.max())
    notes = [line for line in capfd.readouterr().err.splitlines() if "start-up check" in line]
    assert len(notes) == 2 and any(note.endswith("Going on with plain torch in float32.") for note in notes)


def test_the_run_stops_only_if_nothing_passes(extract, crawl, monkeypatch):
    monkeypatch.setattr(Backbone, "__call__", broken)
    with pytest.raises(Pool5Error, match=r"start-up check failed .* plain torch in float32 \(it broke\)"):
        extract(crawl)


def cudnn_on_the_cpu(monkeypatch):
    monkeypatch.setattr(CudnnOps, "conv_relu", Ops.conv_relu)


def test_a_gpu_whose_triton_cannot_build_keeps_cudnn_and_its_graphs(load, as_if_gpu, monkeypatch):
    cudnn_on_the_cpu(monkeypatch)
    monkeypatch.setattr(Backbone, "capture", lambda self, pool: None)
    monkeypatch.setattr("pipeline.networks.ops.kernels.max_pool", broken)
    assert load(images=10**6).notes == [
        "The start-up check failed for cuDNN with Triton in CUDA graphs (it broke). Going on with cuDNN in CUDA graphs."
    ]


def test_a_gpu_that_records_no_graph_keeps_its_kernels(load, as_if_gpu, monkeypatch):
    cudnn_on_the_cpu(monkeypatch)
    monkeypatch.setattr(TritonOps, "max_pool", Ops.max_pool)
    monkeypatch.setattr(Backbone, "capture", broken)
    assert load(images=10**6).notes[0].endswith("Going on with cuDNN with Triton in float16.")
    assert load(images=100).notes == []  # a small job records none


def test_a_timm_model_that_records_no_graph_costs_the_others_nothing(as_if_gpu, tiny_weights, tmp_path, monkeypatch):
    cudnn_on_the_cpu(monkeypatch)
    monkeypatch.setattr(TritonOps, "max_pool", Ops.max_pool)
    monkeypatch.setattr(Backbone, "capture", lambda self, pool: self.spec.timm and broken())
    specs = choose(f"resnet50,mine={save_model(tmp_path)}", None, {})
    with closing(engine.Engine(EngineRequest(specs, "cpu", tiny_weights, images=10**6), 2)) as loaded:
        assert loaded.notes == [
            "The start-up check failed for mine in float16 as a CUDA graph (it broke). "
            "Going on with mine in float16 on plain torch."
        ]


def test_a_gpu_without_fused_kernels_or_sound_float16_uses_plain_torch(load, as_if_gpu, monkeypatch):
    assert load().notes[0].endswith("Going on with plain torch in float16.")
    monkeypatch.setattr(Ops, "max_pool", lambda self, x, **_: torch.max_pool2d(x, 3, 2, 1) * 1e6 / 1e6)  # overflows
    assert load().computed_with["precision"] == "float32"


def test_a_gpu_that_fails_on_progressive_files_keeps_the_others(load, as_if_gpu, monkeypatch):
    def feed(pipeline, jpegs, entries, real=dali.feed):
        return broken() if b"\xff\xc2\0" in jpegs[:700].tobytes() else real(pipeline, jpegs, entries)

    assert load().setup.dali_progressive
    monkeypatch.setattr(dali, "feed", feed)
    setup = load().setup
    assert setup.dali and not setup.dali_progressive


@pytest.mark.parametrize("name", ["resnet18", "resnet50-flip"])
def test_the_stored_values_are_what_the_plain_network_gives(name, monkeypatch):
    backbone = values._plain(SPECS[name], None)
    computed = values._compute(backbone)
    monkeypatch.setattr(values, "_compute", None)
    assert_same(values.expected(backbone, None), computed)


@pytest.mark.parametrize("width", [100, 384, 1280])
def test_a_sketch_keeps_the_length_of_rows_of_any_width(width):
    rows = np.random.default_rng(0).normal(size=(2, width))
    np.testing.assert_allclose(np.linalg.norm(values.sketch(rows), axis=1), np.linalg.norm(rows, axis=1), rtol=0.15)
