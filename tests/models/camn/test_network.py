import numpy as np
import pytest
import torch

from models.camn.history import History
from models.camn.model import Camn
from models.camn.paper import cache
from models.camn.paper.scorer import PaperScorer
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
    scorer = PaperScorer(config, Resources(world.store, device), History.of(table))
    arrays = scorer.prepare(table)
    with torch.no_grad():
        for parameter in scorer.network.parameters():  # so that no attention is close to uniform
            parameter.add_(0.3 * torch.randn_like(parameter) * (parameter.abs().sum(-1, keepdim=True) > 0))
    scorer.network.to(device).eval()
    return scorer, arrays


def literal_batch(scorer, arrays):
    pairs = np.arange(len(arrays.truth))
    return next(prefetch([literal.pair_batch(scorer, arrays, pairs)], scorer.resources.device))


@pytest.mark.parametrize(
    ("variant", "device"),
    [("coa", "cpu"), ("tva", "cpu"), ("ita", "cpu"), pytest.param("coa", "cuda", marks=pytest.mark.gpu)],
)
def test_cached_keys_give_the_literal_scores(world, variant, device):
    scorer, arrays = prepared(world, variant, device)
    classes = literal.logits(scorer.network, literal_batch(scorer, arrays)).detach().cpu()
    expected = classes[:, 1] - classes[:, 0]
    assert expected.std() > 0.1
    tolerance = 1e-4 if device == "cpu" else 0.05  # cuDNN's LSTM uses TF32
    np.testing.assert_allclose(scorer.logits(arrays, scorer.new_cache()), expected, atol=tolerance)


def test_shared_keys_give_the_literal_loss_and_gradients(world):
    scorer, arrays = prepared(world)
    groups = [group for batch in plan(arrays.authors, arrays.candidates, 64) for group in batch]
    (batch,) = prefetch(scorer.batches(arrays, [groups], with_memories=True), torch.device("cpu"))
    assert not batch["in_loss"].all()
    losses = scorer.loss(batch), literal.loss(scorer.network, literal_batch(scorer, arrays))
    torch.testing.assert_close(*losses)
    shared, plain = (torch.autograd.grad(loss, list(scorer.network.parameters())) for loss in losses)
    torch.testing.assert_close(shared, plain, atol=1e-5, rtol=1e-3)


def test_a_full_cache_starts_afresh():
    computed = []

    def remember(users):
        computed.append(users.tolist())
        return {"inputs": torch.tensor(users)[:, None]}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "CPU_BYTES", 3 * 8)
        keys = cache.MemoryCache(remember, 10)
        for users in ([1, 2, 1], [2, 3], [1], [4, 1], [5, 6, 7, 8]):
            rows = keys.rows(np.array(users))
            assert keys.memory["inputs"][rows, 0].tolist() == users
    assert computed[1:4] == [[1, 2], [3], [1, 4]]


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_an_epoch_has_every_pair_once(world, batch_size):
    _, arrays = prepared(world)
    seen = []
    for groups in plan(arrays.authors, arrays.candidates, batch_size, np.random.default_rng(0)):
        slots = lay_out(groups, arrays.authors, arrays.candidates)
        slot, place = np.nonzero(slots.pairs >= 0)
        pairs = slots.pairs[slot, place]
        assert len(slots.queries) <= batch_size
        assert (arrays.candidates.users[pairs] == slots.users[1, slot]).all()
        assert (arrays.candidates.queries[pairs] == slots.queries[slots.slot_queries[slot, place]]).all()
        seen += pairs.tolist()
    assert sorted(seen) == list(range(len(arrays.truth)))


def test_a_query_cannot_read_its_own_post_in_a_memory(world):
    scorer, arrays = prepared(world)
    query = np.flatnonzero(np.isin(arrays.posts, scorer.memory_posts))[0]
    before = scorer.logits(arrays, scorer.new_cache())
    scorer.memory_words[scorer.memory_posts == arrays.posts[query]] = 2
    changed = scorer.logits(arrays, scorer.new_cache()) != before
    assert changed.any()
    assert not changed[arrays.candidates.pairs(query)].any()
