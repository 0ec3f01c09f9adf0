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


def test_a_set_that_lacks_pictures_is_passed_over_for_any_other(questions, tmp_path, caplog):
    table, paths, means = questions
    add_means(tmp_path, "siglip", paths, means)
    assert choose_sets(Resources(tmp_path, "cpu").pictures, table) == ["siglip"]
    assert "resnet50 lacks some" in caplog.text


@pytest.mark.parametrize("complete", ["resnet50-mean", "resnet101"])
@pytest.mark.parametrize("model", ["camn", "cqa"])
def test_a_set_must_have_the_held_out_pictures_too(model, complete, tmp_path):
    rows, maps = cqa.questions(80)
    for number, row in enumerate(rows):
        row |= {"created_at": f"2024-01-01T10:{number // 60:02}:{number % 60:02}", "image": f"{number}.jpg"}
        row |= {"post_id": row["question_id"], "author": "al", "mentions": row["answerers"][:1]}
    paths = [row["image"] for row in rows]
    build_store(tmp_path, paths[:70], {"resnet50": maps[:70]})
    build_store(tmp_path, paths[70:], tags=[["thing"]] * 10)
    add_means(tmp_path, complete, paths, maps.mean((1, 2)), mean_over=[2, 2])
    settings = {"encoder": "none", "epochs": 1}
    run = train(model, rows, tmp_path, tmp_path / "run", settings=settings, device="cpu", progress=False)
    assert list(run.description["recipes"]) == [complete]


def test_pictures_that_only_the_refit_reads_are_noted_and_leave_no_mean(tmp_path):
    rows = [
        {"post_id": n, "author": "al", "text": f"hi @u{n % 2}", "created_at": f"2024-01-{n + 1:02}"} for n in range(30)
    ]
    rows[-1]["image"] = "a.jpg"
    build_store(tmp_path, ["a.jpg"], {"vgg16": np.ones((1, 2, 2, 3))})
    run = train("camn", rows, tmp_path, tmp_path / "run", settings={"encoder": "none", "epochs": 1}, progress=False)
    assert any("also reads vgg16" in note for note in run.metrics["test"]["notes"])
    assert not run.model.state()[1]["vectoriser/vgg16"].any()


def test_a_tag_set_is_refused_as_picture_features(tmp_path):
    build_store(tmp_path, ["a.jpg"], tags=[["thing"]])
    with pytest.raises(InputError, match="holds tags"):
        Resources(tmp_path, "cpu").pictures.width("tags")
