from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import calibrate, hard_pictures
from benchmarks.reference import cosines
from pipeline.networks.backbone import Backbone
from pipeline.networks.int8 import calibration, layers
from pipeline.networks.int8.convolution import IntegerConv, sums_saturate
from pipeline.networks.int8.ops import CalibratedOps, Int8Ops
from pipeline.networks.int8.rounding import round_weights, to_bytes
from pipeline.networks.ops.choice import cpu_ops
from pipeline.networks.ops.onednn import OneDnnOps
from pipeline.networks.ops.plain import Ops
from pipeline.specs import SPECS

pytestmark = pytest.mark.skipif(not isinstance(cpu_ops()[0], Int8Ops), reason="this CPU has no 8-bit layers")

CPU = torch.device("cpu")
PLAIN = Ops(CPU, torch.float32)
NETWORKS = ["vgg16", "resnet50", "siglip"]
HARD = ["dark", "night", "harsh", "noise", "flat", "drawn", "text"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def pictures():
    """A photo, then hard pictures, with another seed than calibration's."""
    photo = Image.fromarray(skimage.data.stereo_motorcycle()[0]).resize((224, 224))
    hard = hard_pictures.generate(1, seed=2)
    return torch.from_numpy(np.stack([photo, *(hard[f"{kind}-0"] for kind in HARD)]))


@pytest.fixture(scope="module")
def tiny_calibration(tmp_path_factory, tiny_weights, pictures):
    folder = tmp_path_factory.mktemp("calibration")
    for name in NETWORKS:
        calibrate.calibrate(name, pictures.numpy(), tiny_weights, folder)
    return folder


def features(name, ops, pictures, weights=None):
    return Backbone(SPECS[name], ops, weights, len(pictures))(pictures)[0].numpy()


def exact_conv(whole, steps, bias, stride=(1, 1), padding=(0, 0), relu=False):
    """What `IntegerConv` computes on a CPU with VNNI."""

    def product(x, step=1.0, shortcut=None):
        sums = F.conv2d(x.double(), whole.double(), None, stride, padding).float()
        y = sums * step * steps[:, None, None] + bias[:, None, None] + (0 if shortcut is None else shortcut)
        return (y.relu() if relu else y).contiguous(memory_format=torch.channels_last)

    return product


@pytest.mark.parametrize("name", NETWORKS)
def test_pretrained_networks_keep_the_tolerance_on_hard_pictures(name, pictures):
    plain, fast = (Backbone(SPECS[name], ops, None, len(pictures)) for ops in (PLAIN, cpu_ops()[0]))
    assert fast.recipe == plain.recipe
    assert calibration.load(fast.recipe["weights_hash"])
    expected, found = (backbone(pictures)[0].float().numpy() for backbone in (plain, fast))
    match = cosines(found, expected)
    assert match.min() >= 0.995 and match.mean() >= 0.999
    lengths = [np.linalg.norm(rows.reshape(len(rows), -1), axis=1) for rows in (found, expected)]
    np.testing.assert_allclose(*lengths, rtol=0.03)


@pytest.mark.parametrize("name", NETWORKS)
def test_features_depend_on_neither_batch_nor_thread(name, pictures, tiny_weights, tiny_calibration):
    backbone = Backbone(SPECS[name], Int8Ops(CPU, torch.float32, tiny_calibration), tiny_weights, len(pictures))
    with ThreadPoolExecutor(4) as threads:  # first, so that they also race to pack the weights
        alone = torch.cat([rows for (rows,) in threads.map(backbone, pictures.split(1))])
    assert torch.equal(backbone(pictures)[0], alone)
    assert not np.array_equal(alone.numpy(), features(name, OneDnnOps(CPU, torch.float32), pictures, tiny_weights))


@pytest.mark.parametrize("name", NETWORKS)
def test_weights_with_no_calibration_run_in_float(name, pictures, tiny_weights):
    found, expected = (
        features(name, kind(CPU, torch.float32), pictures, tiny_weights) for kind in (Int8Ops, OneDnnOps)
    )
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_settings_for_vnni_and_bfloat16_in_simulation(name, pictures, tiny_weights, tiny_calibration, monkeypatch):
    class Simulated(Ops):
        def for_weights(self, weights_hash):
            known = calibration.load(weights_hash, tiny_calibration)
            return CalibratedOps(known, Ops(CPU, torch.bfloat16), limit_pairs=False)

    monkeypatch.setattr(layers, "IntegerConv", exact_conv)
    found, expected = (
        features(name, ops, pictures[:2], tiny_weights) for ops in (Simulated(CPU, torch.float32), PLAIN)
    )
    assert cosines(found, expected).min() >= 0.999


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("centre", [-3, 0, 3])
def test_the_largest_inputs_never_saturate(side, stride, centre):
    whole, _ = round_weights(torch.randn(64, 128, side, side) + centre, sums_saturate())
    x = torch.randint(250, 256, (1, 128, 14, 14), dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    settings = (whole, torch.ones(64), torch.zeros(64), (stride, stride), (side // 2, side // 2))
    torch.testing.assert_close(IntegerConv(*settings)(x), exact_conv(*settings)(x), rtol=1e-6, atol=0)


@pytest.mark.parametrize("side", [1, 3])
def test_limited_pairs_fit_in_16_bits_and_single_weights_keep_8(side):
    weight = torch.randn(512, 64, side, side) ** 3
    whole, steps = round_weights(weight, limit_pairs=True)
    assert 255 * (whole[:, 0::2] + whole[:, 1::2]).abs().max() < 2**15
    assert whole.abs().max() == 127
    assert (whole - weight / steps[:, None, None, None]).abs().max() < 1


def test_bytes_are_rounded_to_nearest():
    x = torch.linspace(-127, 127, 4096).view(8, 512)
    assert torch.equal(to_bytes(x, torch.ones(8, 1), zero=128), (x.round() + 128).to(torch.uint8))


def test_an_input_of_zeros_gives_the_bias():
    inputs = calibration.InputStatistics(mean=torch.zeros(32), size=torch.ones(32))
    weight, bias = torch.randn(16, 32), torch.rand(16)
    conv = layers.Conv(weight[..., None, None], bias, (1, 1), (0, 0), True, inputs, limit_pairs=True)
    linear = layers.Linear(weight, bias, inputs, limit_pairs=True, dtype=torch.float32)
    torch.testing.assert_close(conv(PLAIN.put(torch.zeros(1, 32, 4, 4)))[0, :, 0, 0], bias)
    torch.testing.assert_close(linear(torch.zeros(1, 4, 32))[0, 0], bias)
