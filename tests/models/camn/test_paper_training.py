"""What the paper's networks are trained on, and where they start."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from models.camn.history import History
from models.camn.model import Camn
from models.camn.paper.memories import choose_memories
from models.camn.paper.scorer import PaperScorer
from models.camn.paper.slots import plan
from models.resources import Resources
from models.training.loader import prefetch
from models.training.train import configure
from stores.tables import read_table
from tests.models.camn.conftest import SMALL


def posts_of(*written):
    """From (author, text)."""
    return [{"post_id": i, "author": author, "text": text} for i, (author, text) in enumerate(written)]


def prepared(posts, variant="coa"):
    table = read_table("posts", posts)
    config = configure(Camn, SMALL | {"preset": "paper", "variant": variant, "min_count": 1})
    torch.manual_seed(0)
    scorer = PaperScorer(config, Resources(device="cpu"), History.of(table))
    arrays = scorer.prepare(table)
    scorer.network.eval()
    return scorer, arrays


def whole_batch(scorer, arrays):
    groups = [group for batch in plan(arrays.authors, arrays.candidates, 64) for group in batch]
    return next(prefetch(scorer.batches(arrays, [groups], with_memories=True), torch.device("cpu")))


def test_a_user_whom_only_the_query_made_a_candidate_is_not_in_its_loss():
    scorer, arrays = prepared(posts_of(("a", "tax @x"), ("a", "farm @x @y"), ("a", "navy @z"), ("b", "tax @y")))
    users = [scorer.history.users[user] for user in arrays.candidates.users]
    pairs = list(zip(arrays.candidates.queries.tolist(), users, strict=True))
    left_out = [pair for pair, learned in zip(pairs, arrays.in_loss, strict=True) if not learned]
    assert left_out == [(1, "y"), (2, "z"), (3, "y")]

    chances = expit(scorer.logits(arrays, scorer.new_cache()))
    losses = -np.log(np.where(arrays.truth, chances, 1 - chances))
    assert scorer.loss(whole_batch(scorer, arrays)).item() == pytest.approx(losses[arrays.in_loss].mean(), abs=1e-5)


@pytest.mark.parametrize("variant", ["coa", "lstm-cnn"])
def test_training_starts_from_the_base_rate(variant):
    scorer, arrays = prepared(posts_of(*(("a", f"word{i} @u{i % 20}") for i in range(60))), variant)
    assert expit(scorer.network.bias.item()) == pytest.approx(1 / 20, abs=0.001)
    assert expit(scorer.logits(arrays, scorer.new_cache())).mean() < 0.15


def test_without_pictures_author_and_candidate_are_not_interchangeable():
    scorer, arrays = prepared(posts_of(("a", "tax @b"), ("b", "tax @a"), ("a", "farm"), ("b", "navy")))
    arrays.posts[:] = -1  # both read the same two whole memories, with the same words
    one_way, other_way = scorer.logits(arrays, scorer.new_cache())
    assert abs(one_way - other_way) > 0.01


def test_a_user_who_wrote_nothing_is_remembered_by_posts_that_mention_them():
    history = History.of(read_table("posts", posts_of(("a", "@b @c"), ("a", "@c"), ("a", "@c"), ("b", "hi"))))
    a, b, c, unknown = choose_memories(history, np.array([False, True, False, False]), 2, seed=0).tolist()
    assert (b, unknown) == ([-1, 3], [-1, -1])
    assert a[1] == c[1] == 1  # the post with a picture is always among them
    assert {a[0], c[0]} <= {0, 2}


def test_the_network_learns_from_text_whom_of_many_to_mention(world):
    posts = posts_of(*((f"a{i % 5}", f"topic{i % 12} news @u{i % 12}") for i in range(480)))
    run = world.train("coa", posts, preset="paper", dimension=32, hops=1, words=3, batch_size=32, epochs=6)
    assert run.metrics["test"]["metrics"]["precision@1"] > 0.6  # chance is 1 in 12
