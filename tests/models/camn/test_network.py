import numpy as np
import pytest
import torch

from models.camn.history import History
from models.camn.model import Camn
from models.camn.paper import cache
from models.camn.paper.ranker import PaperRanker
from models.camn.paper.slots import lay_out, plan
from models.resources import Resources
from models.training.loader import prefetch
from models.training.train import configure, load_table
from tests.models.camn import literal
from tests.models.camn.conftest import SMALL


def prepared(world, variant="coa", device="cpu"):
    """With posts that lack a picture or words, a user with no pictures, and one with no posts at all."""
    posts = [
        post | {"image": None} if i % 4 == 0 or post["author"] == "dog" else post for i, post in enumerate(world.posts)
    ]
    posts = [post for post in posts if post["author"] != "cake"][:70]
    posts[-1] = posts[-1] | {"text": "@boat"}
    table = load_table("posts", posts, world.store)
    config = configure(Camn, SMALL | {"preset": "paper", "variant": variant, "batch_size": 16})
    torch.manual_seed(0)
    ranker = PaperRanker(config, Resources(world.store, device), History.of(table))
    asked = ranker.prepare(table)
    with torch.no_grad():
        for parameter in ranker.network.parameters():  # so that no attention is close to uniform
            parameter.add_(0.3 * torch.randn_like(parameter) * (parameter.abs().sum(-1, keepdim=True) > 0))
    ranker.network.to(device).eval()
    return ranker, asked


def literal_batch(ranker, asked):
    pairs = np.arange(len(asked.truth))
    return next(prefetch([literal.pair_batch(ranker, asked, pairs)], ranker.resources.device))


@pytest.mark.parametrize(
    ("variant", "device"),
    [("coa", "cpu"), ("tva", "cpu"), ("ita", "cpu"), pytest.param("coa", "cuda", marks=pytest.mark.gpu)],
)
def test_cached_keys_give_the_literal_scores(world, variant, device):
    ranker, asked = prepared(world, variant, device)
    classes = literal.logits(ranker.network, literal_batch(ranker, asked)).detach().cpu()
    expected = classes[:, 1] - classes[:, 0]
    assert expected.std() > 0.1
    tolerance = 1e-4 if device == "cpu" else 0.05  # cuDNN's LSTM uses TF32
    np.testing.assert_allclose(ranker.logits(asked, ranker.new_cache()), expected, atol=tolerance)


def test_shared_keys_give_the_literal_loss_and_gradients(world):
    ranker, asked = prepared(world)
    groups = [group for batch in plan(asked.authors, asked.candidates, 64) for group in batch]
    (batch,) = prefetch(ranker.batches(asked, [groups], remembering=True), torch.device("cpu"))
    assert not batch["learned"].all()
    losses = ranker.loss(batch), literal.loss(ranker.network, literal_batch(ranker, asked))
    torch.testing.assert_close(*losses)
    shared, plain = (torch.autograd.grad(loss, list(ranker.network.parameters())) for loss in losses)
    torch.testing.assert_close(shared, plain, atol=1e-5, rtol=1e-3)


def test_a_full_cache_starts_afresh():
    computed = []

    def remember(users):
        computed.append(users.tolist())
        return {"inputs": torch.tensor(users)[:, None]}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "CPU_BYTES", 3 * 8)
        keys = cache.KeyCache(remember, 10)
        for users in ([1, 2, 1], [2, 3], [1], [4, 1], [5, 6, 7, 8]):
            rows = keys.rows(np.array(users))
            assert keys.memory["inputs"][rows, 0].tolist() == users
    assert computed[1:4] == [[1, 2], [3], [1, 4]]


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_an_epoch_has_every_pair_once(world, batch_size):
    _, asked = prepared(world)
    seen = []
    for groups in plan(asked.authors, asked.candidates, batch_size, np.random.default_rng(0)):
        slots = lay_out(groups, asked.authors, asked.candidates)
        slot, place = np.nonzero(slots.pairs >= 0)
        pairs = slots.pairs[slot, place]
        assert len(slots.queries) <= batch_size
        assert (asked.candidates.users[pairs] == slots.users[1, slot]).all()
        assert (asked.candidates.queries[pairs] == slots.queries[slots.slot_queries[slot, place]]).all()
        seen += pairs.tolist()
    assert sorted(seen) == list(range(len(asked.truth)))


def test_a_query_cannot_read_its_own_post_in_a_memory(world):
    ranker, asked = prepared(world)
    query = np.flatnonzero(np.isin(asked.posts, ranker.memory_posts))[0]
    before = ranker.logits(asked, ranker.new_cache())
    ranker.memory_words[ranker.memory_posts == asked.posts[query]] = 2
    changed = ranker.logits(asked, ranker.new_cache()) != before
    assert changed.any()
    assert not changed[asked.candidates.pairs(query)].any()
