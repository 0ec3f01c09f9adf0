import numpy as np
import pytest
import safetensors.numpy
import skimage.data
import torch

import pipeline
from benchmarks.reference import Reference, cosines, picture, write_random_weights
from pipeline.networks import digest
from pipeline.networks.backbone import Backbone
from pipeline.networks.ops.choice import cpu_ops
from pipeline.networks.ops.gpu import CudnnOps, TritonOps
from pipeline.networks.ops.onednn import OneDnnOps, PackedWeights
from pipeline.networks.ops.plain import Ops
from pipeline.networks.probe import values
from pipeline.specs import SPECS, Spec
from stores import FeatureStore
from tests.pipeline.pictures import encode, write

PINNED = [name for name, spec in SPECS.items() if values.is_pinned(spec)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {
        "cat.jpg": encode(skimage.data.chelsea(), quality=85),
        "coffee.png": encode(skimage.data.coffee(), "PNG"),
        "rocket.jpg": encode(skimage.data.rocket(), quality=85, progressive=True),
    }
    return write(tmp_path_factory.mktemp("photos"), files)


def assert_match(store, name, photos, weights=None):
    paths = sorted(photos.iterdir())
    found, expected = FeatureStore(store).features(name, paths), Reference(name, weights).of_files(paths)
    assert found.shape == (3, *SPECS[name].shape) and found.dtype == np.float16
    match = cosines(found, expected)
    assert match.min() >= 0.99 and match.mean() >= 0.999
    assert np.linalg.norm(found.astype(np.float32)) == pytest.approx(np.linalg.norm(expected), rel=0.03)


@pytest.mark.parametrize("name", [name for name in SPECS if SPECS[name].repo.startswith("timm/")])
def test_an_entry_normalises_as_its_weights_were_trained(name):
    import timm

    spec = SPECS[name]
    published = timm.get_pretrained_cfg(spec.repo.removeprefix("timm/"))
    if spec.architecture == "inception":  # torchvision's model rescales the published normalisation to this one itself
        assert spec.mean == spec.std == (0.5, 0.5, 0.5)
    else:
        assert (spec.mean, spec.std) == (published.mean, published.std)


def test_pretrained_features_match_the_unfused_networks(photos, tmp_path):
    pipeline.extract(photos, tmp_path, PINNED, device="cpu", quiet=True)
    for name in PINNED:
        assert_match(tmp_path, name, photos)
    cat, coffee = (
        [tag.label.lower() for tag in tags[:5]] for tags in FeatureStore(tmp_path).tags(["cat.jpg", "coffee.png"])
    )
    assert "cat" in cat and any("coffee" in label for label in coffee)


@pytest.mark.parametrize("name", [name for name in SPECS if name not in PINNED])
def test_the_rest_of_the_registry_matches_with_random_weights(name, photos, tmp_path):
    weights, photo = write_random_weights(tmp_path, [name]), photos / "cat.jpg"
    pixels = torch.from_numpy(picture(photo, SPECS[name].side))[None]
    (found,) = Backbone(SPECS[name], cpu_ops()[0], weights, 1)(pixels)
    assert cosines(found.numpy(), Reference(name, weights).of_files([photo])) >= 0.999


@pytest.mark.parametrize("name", PINNED)
def test_the_hash_of_pinned_weights_is_the_one_that_stores_have(name):
    found = digest.weights_hash(SPECS[name], SPECS[name].weights_file(None))
    assert found in safetensors.numpy.load_file(values.FILE)


@pytest.mark.gpu
def test_gpu_features_match_the_unfused_networks(photos, tmp_path):
    names = list(SPECS)
    weights = write_random_weights(tmp_path / "weights", names)
    pipeline.extract(photos, tmp_path / "store", names, weights=weights, device="cuda", quiet=True)
    for name in names:
        assert_match(tmp_path / "store", name, photos, weights)


@pytest.mark.parametrize("name", ["vgg16", "resnet50", "siglip"])
def test_every_kind_of_fused_operation_equals_plain_torch(name, device, tiny_weights):
    pictures = torch.randint(256, (3, 224, 224, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    (expected,) = Backbone(SPECS[name], Ops(torch.device("cpu"), torch.float32), tiny_weights, 3)(pictures)
    kinds = {"cpu": [OneDnnOps], "cuda": [CudnnOps, TritonOps]}[device]
    for kind in kinds:
        fused = kind(torch.device(device), torch.float32 if device == "cpu" else torch.float16)
        (found,) = Backbone(SPECS[name], fused, tiny_weights, 3)(pictures.to(device))
        assert cosines(found.cpu().numpy(), expected.numpy()).min() > 0.9999


@pytest.mark.parametrize(
    ("onednn", "avx2", "bfloat16", "expected"),
    [
        (True, True, True, ["int8 and bfloat16", "bfloat16", "float32"]),
        (True, True, False, ["int8 and float32", "float32", "float32"]),
        (True, False, False, ["float32", "float32"]),
        (False, True, False, ["float32"]),
    ],
)
def test_a_cpu_is_offered_what_it_can_run_fastest_first(onednn, avx2, bfloat16, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn)
    monkeypatch.setattr(torch.cpu, "_is_avx2_supported", lambda: avx2)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: bfloat16)
    offered = cpu_ops()
    assert [kind.precision for kind in offered] == expected
    assert len({kind.name for kind in offered}) == len(offered)
    assert type(offered[-1]) is Ops


def test_weights_are_packed_once_for_each_size_and_number_of_threads(monkeypatch):
    packed_for = []
    packings = PackedWeights(lambda shape: packed_for.append((shape, torch.get_num_threads())))
    for threads, length in [(2, 5), (1, 5), (1, 5), (1, 7), (2, 5)]:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        packings.for_input(torch.zeros(length))
    assert packed_for == [([5], 2), ([5], 1), ([7], 1)]


def test_one_registry_entry_adds_a_backbone(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(SPECS, "vgg11", Spec("timm/vgg11.tv_in1k", "vgg", (7, 7, 512)))
    weights = write_random_weights(tmp_path, ["vgg11"])
    paths = [photos / "cat.jpg"]
    found = pipeline.embed(paths, "vgg11", weights=weights, device="cpu")["vgg11"]
    pipeline.unload()
    assert cosines(found, Reference("vgg11", weights).of_files(paths)) >= 0.999
