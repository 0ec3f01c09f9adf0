"""A `remove` beside a training run."""

import shutil

import numpy as np
import pytest

from models import train
from models.pictures.reader import PictureReader
from models.resources import Resources
from stores import FeatureStore, removals
from stores.upkeep.remove import remove
from tests.builders import build_store
from tests.models.builders import tiny_encoder
from tests.models.camn import conftest as camn
from tests.models.cqa import builders as cqa
from tests.models.possession.conftest import constructed, vectors  # noqa: F401


@pytest.fixture
def racing(monkeypatch):
    """Each time a run asks the store for pictures, remove one of them just after it has read the list of removals."""
    read, asked, gone = removals.read, [], []

    def read_then_remove(root):
        before = read(root)
        if asked and (left := sorted(set(asked.pop()) - before - {None})):
            gone.extend(remove(left[:1], root).erased)
        return before

    def watched(method):
        def call(self, *arguments):
            asked[:] = [getattr(arguments[-1], "image_hashes", arguments[-1])]
            return method(self, *arguments)

        return call

    monkeypatch.setattr(removals, "read", read_then_remove)
    for name in "bank", "tags":
        monkeypatch.setattr(PictureReader, name, watched(getattr(PictureReader, name)))
    return gone


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("model", ["camn", "cqa", "possession"])
def test_training_goes_on(model, preset, racing, request, tmp_path):
    store, settings = tmp_path / "store", {"encoder": tiny_encoder(tmp_path / "text")} if preset == "default" else {}
    if model == "camn":
        rows, settings = camn.World(tmp_path).posts, settings | camn.SMALL
    elif model == "cqa":
        rows, settings = cqa.forum(store, 120), settings or cqa.SMALL
    else:
        rows, shared = request.getfixturevalue("constructed")
        shutil.copytree(shared, store)
        settings = settings or {"vectors": request.getfixturevalue("vectors"), "hidden": 8}
    options = {"preset": preset, "settings": settings | {"epochs": 1}, "device": "cpu", "progress": False}
    metrics = train(model, rows, store, tmp_path / "run", **options).metrics["test"]["metrics"]
    assert len(racing) > 1 and metrics


def test_a_removed_picture_is_masked(tmp_path):
    hashes = build_store(tmp_path, ["0.jpg", "1.jpg"], {"vgg16": np.ones((2, 2, 2, 3))}).hashes(["0.jpg", "1.jpg"])
    resources = Resources(tmp_path, "cpu")
    before = resources.pictures.bank("vgg16", hashes)
    remove(["0.jpg"], tmp_path)
    assert resources.pictures.bank("vgg16", hashes).pooled().tolist() == [[0, 0, 0], [1, 1, 1]]
    assert before.pooled().all() and len(FeatureStore(tmp_path).arrays("vgg16")) == 1
