"""The default models read pooled sets, and a user's own backbone."""

import numpy as np
import pytest

from models import load, train
from models.pictures.choice import choose_sets
from models.resources import Resources
from stores import FeatureStore, InputError, Pool5Error, manifest
from stores.shards import write_shard
from stores.tables import bind_images, read_table
from tests.builders import build_store
from tests.models.builders import tiny_encoder
from tests.models.camn import conftest as camn
from tests.models.cqa import builders as cqa
from tests.models.possession.conftest import constructed  # noqa: F401


def add_means(root, name, paths, means, **recipe):
    recipe = {"kind": "array", "weights": "none", "shape": [means.shape[1]], "dtype": "float16", **recipe}
    manifest.register(root, name, recipe)
    write_shard(root / name, FeatureStore(root).hashes(paths), means.astype(np.float16))


@pytest.mark.parametrize(
    ("name", "recipe"), [("resnet50-mean", {"mean_over": [2, 2]}), ("mine", {"timm": {}, "origin": "/models/mine"})]
)
@pytest.mark.parametrize("model", ["camn", "cqa", "possession"])
def test_a_default_model_trains_from_a_store_with_no_maps(model, name, recipe, request, tmp_path):
    settings = {"encoder": tiny_encoder(tmp_path / "text"), "epochs": 1}
    if model == "camn":
        rows, settings = camn.World(tmp_path).posts, settings | camn.SMALL
    elif model == "cqa":
        rows = cqa.questions(60)[0]
    else:
        rows = request.getfixturevalue("constructed")[0]
    paths, store = sorted({row["image"] for row in rows if row.get("image")}), tmp_path / "pooled"
    build_store(store, paths, tags=[["thing"]] * len(paths))
    add_means(store, name, paths, np.random.default_rng(0).random((len(paths), 8)), **recipe)
    run = train(model, rows, store, tmp_path / "run", settings=settings, device="cpu", progress=False)
    again = load(tmp_path / "run", store, device="cpu")
    assert name in again.description["recipes"] and again.predict(rows[:3]) == run.predict(rows[:3])


@pytest.fixture
def questions(tmp_path):
    """A table, and a store that has maps for half of its pictures."""
    rows, maps = cqa.questions(3)
    paths = [row["image"] for row in rows]
    build_store(tmp_path, paths[:2], {"resnet50": maps[:2]})
    build_store(tmp_path, paths[2:], {"inception": maps[2:, 0, 0]})
    return bind_images(read_table("questions", rows), tmp_path), paths, maps.mean((1, 2))


def test_the_pooled_set_stands_in_for_maps_that_lack_pictures(questions, tmp_path):
    table, paths, means = questions
    add_means(tmp_path, "resnet50-mean", paths, means, mean_over=[2, 2])
    resources = Resources(tmp_path, "cpu")
    assert choose_sets(resources.pictures, table) == ["resnet50-mean"]
    np.testing.assert_allclose(resources.pictures.pooled("resnet50", table), means, rtol=1e-3)


def test_a_run_trained_on_maps_refuses_the_means_of_other_weights(questions, tmp_path):
    table, paths, means = questions
    recipes = Resources(tmp_path, "cpu").pictures.recipes_of(["resnet50"])
    add_means(tmp_path, "resnet50-mean", paths, means, mean_over=[2, 2], weights="others")
    later = Resources(tmp_path, "cpu", recipes=recipes)
    with pytest.raises(InputError, match="weights = 'none'"):
        later.pictures.pooled("resnet50", table)


def test_a_trained_run_reads_no_set_whose_recipe_it_did_not_save(questions, tmp_path):
    with pytest.raises(Pool5Error, match="feature_sets"):
        Resources(tmp_path, "cpu", recipes={}).pictures.pooled("resnet50", questions[0])
