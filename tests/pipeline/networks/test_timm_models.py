"""Any timm model as a feature set."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import torch
from safetensors.torch import load_file, save_file

import pipeline
from benchmarks.reference import TimmReference, cosines, picture
from pipeline.networks.backbone import Backbone
from pipeline.networks.ops.choice import float_cpu_ops
from pipeline.networks.ops.plain import Ops
from pipeline.networks.timm_models import model
from pipeline.specs import choose, download
from stores import FeatureStore, InputError
from tests.pipeline.networks.own_models import assert_matches_timm, edit_config, save_model
from tests.pipeline.pictures import encode, jpeg, write, write_tiny_weights

COMMITS = {"first": "1" * 40, "second": "2" * 40}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("saved") / "best")


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "best")


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    """A hub with two commits of timm/tiny. `hub["main"]` is the newest."""
    shutil.copytree(saved, tmp_path / "hub" / COMMITS["first"])
    save_model(tmp_path / "hub" / COMMITS["second"], seed=1)
    branches = {"main": COMMITS["first"]}

    def fetch(repo, name, revision):
        assert repo == "timm/tiny" and name in ("config.json", "model.safetensors")
        return tmp_path / "hub" / branches.get(revision, revision) / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch)
    return branches


def recipes_of(features, weights=None):
    return json.loads(json.dumps({name: spec.recipe() for name, spec in choose(features, None, {}, weights).items()}))


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("vit_small_patch14_dinov2.lvd142m", (384,)),
        ("convnext_tiny.fb_in1k:map", (7, 7, 768)),
        ("efficientnet_b0.ra_in1k", (1280,)),
    ],
)
def test_pretrained_models_match_timm(source, shape, tmp_path):
    (spec,) = choose(f"mine=timm/{source}", None, {}).values()
    photo = write(tmp_path, {"cat.png": encode(skimage.data.chelsea(), "PNG")}) / "cat.png"
    (found,) = Backbone(spec, float_cpu_ops()[0], None, 1)(torch.from_numpy(picture(photo, spec.side))[None])
    expected = TimmReference(source.removesuffix(":map"), spec.is_map).of_files([photo])
    assert spec.shape == shape and cosines(found.numpy(), expected) >= 0.999


def test_own_models_share_a_store_and_later_runs_need_only_their_names(extract, crawl, folder, tmp_path):
    second, vit = save_model(tmp_path / "second", seed=1), save_model(tmp_path / "vit", "test_vit", reg_tokens=4)
    extract(crawl, features=f"resnet50,v1={folder}:map,v2={second},Tokens={vit}:map")
    write(crawl, {"new.jpg": jpeg(9)})
    assert extract(crawl, features=None).computed == 1
    store, paths = FeatureStore(tmp_path / "store"), sorted(crawl.iterdir())
    assert_matches_timm(store.features("v1", paths), folder, paths, as_map=True)
    assert_matches_timm(store.features("v2", paths), second, paths)
    assert_matches_timm(store.features("tokens", paths), vit, paths, as_map=True)
    assert store.features("v1", paths).min() < 0

    moved = shutil.move(folder, tmp_path / "moved")
    assert extract(crawl, features=f"v1={moved}:map").computed == 0
    assert choose("v1", None, FeatureStore(tmp_path / "store").recipes)["v1"].repo == str(moved)


def test_a_folder_that_was_trained_further_is_refused(folder):
    stored = recipes_of(f"mine={folder}")
    save_model(folder, seed=1)
    for features in ("mine", f"mine={folder}"):
        with pytest.raises(InputError, match="weights_hash"):
            choose(features, None, stored)


def test_another_normalisation_or_output_is_refused(folder):
    stored = recipes_of(f"mine={folder}")
    with pytest.raises(InputError, match="Leave out :map"):
        choose(f"mine={folder}:map", None, stored)
    edit_config(folder, lambda config: config["pretrained_cfg"].update(std=[1, 1, 1]))
    with pytest.raises(InputError, match="std = "):
        choose(f"mine={folder}", None, stored)


def test_other_weights_are_refused_with_nothing_new_and_without_torch(extract, crawl, tmp_path):
    extract(crawl)
    other = write_tiny_weights(tmp_path / "other", seed=1)
    program = f"""
import sys, pipeline, stores
try:
    pipeline.extract({str(crawl)!r}, {str(tmp_path / "store")!r}, weights={str(other)!r})
except stores.InputError as error:
    print("torch" in sys.modules, error)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert said.startswith("False") and "weights_hash" in said


def test_a_store_keeps_its_revision_when_the_hub_moves_on(hub):
    stored = recipes_of("mine=timm/tiny")
    hub["main"] = COMMITS["second"]
    for features in ("mine", "mine=timm/tiny"):
        assert choose(features, None, stored)["mine"].weights_file(None).parent.name == COMMITS["first"]
    with pytest.raises(InputError, match="weights_hash"):
        choose(f"mine=timm/tiny@{COMMITS['second']}", None, stored)


def test_a_weights_folder_stands_in_for_the_hub_and_for_a_folder(hub, folder, tmp_path, monkeypatch):
    features = f"a=timm/tiny,b={folder}"
    stored = recipes_of(features)
    assert download(tmp_path / "weights", features) == ["timm/tiny", "best"]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    shutil.rmtree(folder)
    offline = pipeline.embed([jpeg(0)], recipes=stored, weights=tmp_path / "weights", device="cpu")
    assert np.array_equal(offline["a"], offline["b"])
    assert recipes_of("a=timm/tiny", tmp_path / "weights")["a"]["weights_hash"] == stored["a"]["weights_hash"]


def test_two_models_never_share_a_place_in_a_weights_folder(hub, folder, tmp_path):
    other, weights = shutil.copytree(folder, tmp_path / "other/best"), tmp_path / "weights"
    revisions = f"a=timm/tiny,b=timm/tiny@{COMMITS['second']}"
    for features in (f"a={folder},b={other}", revisions):
        with pytest.raises(InputError, match="one place"):
            download(weights, features)
    download(weights, "a=timm/tiny,b=timm/tiny:map")
    with pytest.raises(InputError, match="one place"):
        choose(revisions, None, {}, weights)


def test_a_new_set_is_not_made_from_another_folder_of_the_same_name(folder, tmp_path):
    download(tmp_path / "weights", f"v1={folder}")
    with pytest.raises(InputError, match=f"no folder.*{tmp_path}/weights/best"):
        choose(f"v2={tmp_path}/absent/best", None, {}, tmp_path / "weights")


def test_signed_maps_are_never_kept_in_8_bits(folder):
    with pytest.raises(InputError, match="negative"):
        choose(f"mine={folder}:map", "uint8", {})
    stored = {"vgg16": choose("vgg16", "uint8", {})["vgg16"].recipe()}
    specs = choose(f"mine={folder}:map,resnet50", None, stored)
    assert (specs["mine"].dtype, specs["resnet50"].dtype) == ("float16", "uint8")


def change_config(**fields):
    return lambda folder: edit_config(folder, lambda config: config.update(fields))


def change_tensors(change):
    def rewrite(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        save_file(change(tensors), folder / "model.safetensors")

    return rewrite


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"half"), "not a whole safetensors"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "vit"}'), "not describe a timm model"),
        (shutil.rmtree, "no folder"),
        (change_config(architecture="hf-hub:someone/else"), "does not know"),
        (change_config(model_args={"checkpoint_path": "a.pth"}), "will not pass"),
        (change_config(model_args={"no_such": 1}), "cannot build"),
        (change_config(model_args={"img_size": [64, 32]}), "square RGB"),
        (change_config(model_args={"depths": [1, 1, 1, 1]}), "no place for its tensor"),
        (change_config(model_args={"dims": [8, 8, 8, 8]}), "does not fit"),
        (change_tensors(lambda tensors: dict(list(tensors.items())[:-1])), "has no tensor"),
    ],
)
def test_a_folder_that_cannot_be_trusted_is_refused_before_the_store_is_made(spoil, cause, folder, extract, crawl):
    spoil(folder)
    with pytest.raises(InputError, match=cause):
        extract(crawl, features=f"mine={folder}")
    assert not (crawl.parent / "store").exists()


def test_weights_as_training_scripts_leave_them_are_loaded(folder, saved, crawl):
    change_tensors(lambda tensors: {f"module.{name}": tensor.bfloat16() for name, tensor in tensors.items()})(folder)
    (folder / "model.safetensors").rename(folder / "epoch-3.safetensors")
    paths = [crawl / "0.jpg"]
    assert_matches_timm(pipeline.embed(paths, f"mine={folder}", device="cpu")["mine"], saved, paths)


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ("../up=x", "cannot name"),
        ("resnet50=timm/resnet50.a1_in1k", "own use"),
        ("catalog=x", "own use"),
        ("tags-mine=x", "own use"),
        ("mine=", "names no model"),
        ("mine=timm/a b", "no name on the hub"),
        ("mine=x,mine=y", "two models"),
        ("mine-mean=x", "mean of a map"),
        ("siglip-mean", "not a map"),
        ("mine", "Unknown feature set"),
    ],
)
def test_bad_names_are_refused(features, cause):
    with pytest.raises(InputError, match=cause):
        choose(features, None, {})


@pytest.mark.skipif(len(float_cpu_ops()) == 1, reason="this torch has no oneDNN")
def test_a_model_that_loses_accuracy_goes_on_in_float32_and_slows_no_other(
    extract, crawl, folder, tmp_path, monkeypatch, capfd
):
    def pack_badly(network, kind, side, pack=model.pack_layers):
        network.stem[0].bias[0] += 1
        pack(network, kind, side)

    monkeypatch.setattr(model, "pack_layers", pack_badly)
    extract(crawl, features=f"resnet50,mine={folder}", quiet=False)
    (note,) = [line for line in capfd.readouterr().err.splitlines() if "start-up check" in line]
    assert note.endswith(f"Going on with mine in float32 on {Ops.name}.")
    paths = sorted(crawl.iterdir())
    assert_matches_timm(FeatureStore(tmp_path / "store").features("mine", paths), folder, paths)
