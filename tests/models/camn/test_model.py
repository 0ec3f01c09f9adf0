from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from models import load
from models.camn.config import VARIANTS
from models.camn.model import Camn
from models.training.train import configure
from stores.errors import InputError


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_trains_and_loads(world, variant, device):
    precision = "auto" if device == "cuda" or variant in ("coa", "mlan") else "float32"
    run = world.train(variant, preset="paper", device=device, epochs=1, precision=precision)
    rows = run.predict(world.new_posts, top=2)
    assert [row["post_id"] for row in rows] == [post["post_id"] for post in world.new_posts]
    assert all(len(set(row["users"])) == 2 and 1 >= row["scores"][0] >= row["scores"][1] >= 0 for row in rows)
    again = load(run.folder, world.store, device=device).predict(world.new_posts, top=2)
    np.testing.assert_allclose([row["scores"] for row in again], [row["scores"] for row in rows], atol=1e-5)
    assert device == "cuda" or again == rows
    assert set(run.metrics["test"]["baselines"]) == {"most frequent", "most recent"}


def test_threads_that_share_a_run_get_the_answers_that_one_thread_gets(world, run):
    parts = [[post] for post in world.new_posts[:8]] * 8
    expected = list(map(run.predict, parts))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run.predict, parts)) == expected


def test_the_default_reads_the_picture(world, run):
    assert run.evaluate(world.new_posts).metrics["precision@1"] >= 0.9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_paper_network_reads_the_picture_and_text_alone_cannot(world, device):
    settings = {"preset": "paper", "device": device, "dimension": 32, "learning_rate": 0.01, "patience": 20}
    settings["precision"] = "auto" if device == "cuda" else "float32"
    assert world.train("coa", epochs=20, **settings).evaluate(world.new_posts).metrics["precision@1"] >= 0.8
    assert world.train("au-hmnn", epochs=3, **settings).evaluate(world.new_posts).metrics["precision@1"] < 0.6


@pytest.mark.parametrize("variant", ["relevance", "nb", "pmpr", "car"])
def test_text_tells_whom_to_mention_with_no_store(world, variant):
    def post(i):
        topic = ["tax", "farm", "navy"][i % 3]
        return {"post_id": i, "author": f"a{i % 2}", "text": f"our {topic} bill @u{i % 3}"}

    run = world.train(variant, [post(i) for i in range(60)])
    drafts = [post(i) | {"image": "never-extracted.jpg"} for i in range(60, 66)]
    assert load(run.folder, world.folder / "none").evaluate(drafts).metrics["precision@1"] == 1


@pytest.mark.parametrize("variant", ["relevance", "coa", "lstm-cnn", "nb"])
def test_a_new_author_and_an_empty_post_get_an_answer(world, variant):
    rows = world.train(variant, epochs=1, refit=False).predict([{"post_id": "1", "author": "New", "text": ""}])
    assert sorted(rows[0]["users"]) == ["boat", "cake", "dog"]
    assert np.isfinite(rows[0]["scores"]).all()


@pytest.mark.parametrize("variant", ["relevance", "coa", "nb", "car"])
@pytest.mark.parametrize("timed", [True, False])
def test_a_table_of_three_posts_trains(world, variant, timed):
    posts = [
        {"post_id": i, "author": "a", "text": "@b"} | ({"created_at": f"2024-01-0{i + 1}"} if timed else {})
        for i in range(3)
    ]
    rows = world.train(variant, posts, epochs=1).predict(
        [{"post_id": who, "author": who, "text": "hi"} for who in "ab"]
    )
    assert [row["users"] for row in rows] == [["b"], []]


def test_a_prediction_does_not_depend_on_the_other_rows(world, run):
    together = run.predict(world.new_posts)
    for post, expected in zip(world.new_posts[:3], together, strict=False):
        assert run.predict([post])[0]["scores"] == pytest.approx(expected["scores"], abs=1e-3)


def test_metrics_by_hand(world):
    history = ["x", "x", "x", "y", "y", "z"]
    posts = [{"post_id": i, "author": "a", "text": f"@{user}"} for i, user in enumerate(history)]
    run = world.train("nb", posts)
    tests = [
        {"post_id": f"t{i}", "author": "a", "text": text} for i, text in enumerate(["@x @z", "@y @new", "@new", "hi"])
    ]
    result = run.evaluate(tests)
    assert result.counts == {"posts": 4, "that mention someone": 3, "counted": 2}
    expected = {"precision@1": 1 / 2, "recall@1": 1 / 4, "f@1": 1 / 3, "precision@3": 3 / 6, "recall@3": 3 / 4}
    expected |= {"mrr": 3 / 4, "hits@3": 1, "coverage": 2 / 3, "precision@1 of all": 1 / 3}
    assert {name: result.baselines["most frequent"][name] for name in expected} == pytest.approx(expected)
    assert result.baselines["most recent"]["precision@2"] == pytest.approx(2 / 4)


def test_posts_without_mentions_are_refused(world):
    with pytest.raises(InputError, match="mentions another user"):
        world.train(posts=[{"post_id": i, "author": "a", "text": "hello @a"} for i in range(20)])


def test_the_paper_preset_has_the_papers_settings():
    config = configure(Camn, {"preset": "paper"})
    assert (config.variant, config.dimension, config.hops, config.memories, config.words) == ("coa", 300, 7, 5, 31)
    assert (config.dropout, config.weight_decay, config.test_share, config.refit) == (0.2, 9e-9, 0.2, False)
    assert not config.splits_by_time(has_times=True)
    assert configure(Camn, {}).splits_by_time(has_times=True)
    with pytest.raises(InputError, match="lstm-cnn"):
        configure(Camn, {"variant": "lstm"})
