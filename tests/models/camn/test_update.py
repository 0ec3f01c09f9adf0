"""Adding posts to a trained model, and what its answers say beside the ranking."""

import json
import shutil

import numpy as np
import pytest
import torch

from models import load
from models.camn.history import History
from models.camn.merge import merge_posts
from models.camn.model import Camn
from stores.tables import read_table
from stores.upkeep.remove import remove
from tests.models.camn.conftest import bound


@pytest.fixture
def model(world, run):
    return load(run.folder, world.store, device="cpu").model


def post(name, text, author="newcomer", **more):
    return {"post_id": name, "author": author, "text": text, **more}


def saved_and_restored(model):
    vocabulary, tensors = model.state()
    again = Camn(model.config, model.resources)
    again.restore(json.loads(json.dumps(vocabulary)), {name: torch.as_tensor(x) for name, x in tensors.items()})
    again.calibration = model.calibration
    return again


def described(history):
    """Each post in order, whatever numbers its users have."""
    mentions = [
        [history.users[u] for u in history.mention_users[history.mention_posts == p]] for p in range(len(history))
    ]
    authors = [history.users[author] for author in history.authors]
    return history.fingerprints.tolist(), history.ids.tolist(), history.times.tolist(), authors, mentions


@pytest.mark.parametrize("seed", range(5))
def test_a_history_after_updates_is_that_of_the_latest_rows_in_time_order(seed):
    rng = np.random.default_rng(seed)
    years, history, latest = iter(rng.permutation(100) + 1920), None, {}
    for _ in range(4):
        rows = [
            post(name, f"t{rng.integers(99)}", f"u{rng.integers(6)}", created_at=f"{next(years)}-01-01")
            | {"mentions": [f"u{user}" for user in rng.choice(12, rng.integers(4), replace=False)]}
            for name in rng.choice(25, 10, replace=False).tolist()
        ]
        latest |= {row["post_id"]: row for row in rows}
        table = read_table("posts", sorted(rows, key=lambda row: row["created_at"]) if history is None else rows)
        history = History.of(table) if history is None else merge_posts(history, table, frozenset()).history
    whole = read_table("posts", sorted(latest.values(), key=lambda row: row["created_at"]))
    assert described(history) == described(History.of(whole))


def test_an_undated_new_post_is_the_latest_and_an_undated_edit_keeps_its_place():
    history = History.of(read_table("posts", [post(i, f"@u{i}", created_at=f"202{i}-01-01") for i in range(3)]))
    change = merge_posts(history, read_table("posts", [post(9, "@new"), post(1, "@edited")]), frozenset())
    assert described(change.history)[-1] == [["u0"], ["edited"], ["u2"], ["new"]]


def test_deleted_accounts_stay_apart_across_updates():
    history = History.of(read_table("posts", [post(i, "@b", "[deleted]") for i in range(3)]))
    for name in (7, 8):
        history = merge_posts(history, read_table("posts", [post(name, "@b", "[deleted]")]), frozenset()).history
    assert len(set(history.authors)) == 5


def test_deleted_accounts_stay_apart_when_an_update_has_more_rows_than_there_are_users():
    def posts(names):
        return read_table("posts", [post(name, "@b", "[deleted]" if name in (5, 12) else "a") for name in names])

    history = merge_posts(History.of(posts(range(6))), posts(range(10, 16)), frozenset()).history
    assert len(set(history.authors)) == 3


def test_new_users_and_words_are_used_though_they_come_a_post_at_a_time(world):
    topics = ["tax", "farm", "navy"]
    posts = [post(i, f"our {topics[i % 3]} bill @u{i % 3}", f"a{i % 2}") for i in range(120)]
    model = world.train(posts=posts, encoder=None).model
    drafts = read_table("posts", [post(word, f"our {word} bill", "a0") for word in ("comet", "reef", "farm")])
    model.predict(drafts, 1)  # nothing that it prepares may outlive the update
    for i in range(24):
        model.update(read_table("posts", [post(f"n{i}", ["our comet bill @nasa", "our reef bill @noaa"][i % 2], "a0")]))
        model = saved_and_restored(model) if i < 4 else model
    assert [row["users"] for row in model.predict(drafts, 1)] == [["nasa"], ["noaa"], ["u1"]]
    assert saved_and_restored(model).predict(drafts, 5) == model.predict(drafts, 5)


def test_rows_that_a_run_already_has_change_nothing(world, model):
    drafts = bound(world, world.new_posts)
    before = model.predict(drafts, 3)
    assert model.update(bound(world, world.posts[20:60])) == []
    assert len(model.history) == len(world.posts)
    for row, expected in zip(model.predict(drafts, 3), before, strict=True):
        assert row["scores"] == pytest.approx(expected["scores"], abs=2e-3)


def test_a_run_keeps_a_vector_only_for_a_post_that_has_a_picture_that_is_not_removed(world, run, tmp_path):
    store = shutil.copytree(world.store, tmp_path / "store")
    model = load(run.folder, store, device="cpu").model
    pictures = model.scorer.posts.dense["picture"]
    vector, (erased,) = pictures.values[pictures.rows[0]], model.history.pictures[:1]
    remove([erased], store)
    kept = sum(picture not in (None, erased) for picture in model.history.pictures)
    model.update(read_table("posts", [post("new", "hello @dog")]))
    vocabulary, tensors = model.state()
    assert len(tensors["posts/picture"]) == kept and not (tensors["posts/picture"] == vector).all(axis=1).any()
    assert erased not in json.dumps(vocabulary)


def test_an_update_says_when_to_train_again(world, model):
    many = [post(f"n{i}", "hello @dog") for i in range(len(world.posts))]
    (reason,) = model.update(read_table("posts", many))
    assert f"learned from {len(world.posts)}" in reason
    plain = world.train(posts=many, epochs=1).model
    pictures, times = plain.update(read_table("posts", world.new_posts[:3]))
    assert "have pictures" in pictures and "have times" in times


def test_only_a_run_that_ranks_from_evidence_can_update(world, model):
    assert model.can_update and not world.train("nb").model.can_update
    vocabulary, tensors = model.state()
    format_1 = {name: torch.as_tensor(x) for name, x in tensors.items() if name not in ("history/ids", "history/times")}
    model.restore(vocabulary, format_1)
    assert not model.can_update


def test_users_already_mentioned_and_unknown_authors_are_marked(world, run):
    author = world.posts[0]["author"]
    drafts = [post(1, "hi @Dog", author), post(2, "hi", "nobody yet") | {"mentions": ["cake"]}, post(3, "hi", "dog")]
    rows = run.predict(drafts)
    marked = [np.array(row["users"])[row["already_mentioned"]].tolist() for row in rows]
    assert marked == [["dog"], ["cake"], []]
    assert [row["known_author"] for row in rows] == [True, False, True]


def test_excluded_users_give_up_their_places_and_change_no_score(world, model):
    drafts = bound(world, world.new_posts[:6])
    for row, whole in zip(
        model.predict(drafts, 2, frozenset({"dog", "unknown"})), model.predict(drafts, 3), strict=True
    ):
        others = [pair for pair in zip(whole["users"], whole["scores"], strict=True) if pair[0] != "dog"]
        assert list(zip(row["users"], row["scores"], strict=True)) == others and len(others) == 2
    assert model.predict(drafts, 2, frozenset({"boat", "cake", "dog"}))[0]["users"] == []
