import numpy as np
import pytest

from models.camn.candidates import choose_candidates
from models.camn.config import CamnConfig
from models.camn.history import History
from models.camn.queries import Queries
from stores.tables import read_table


@pytest.mark.parametrize(
    "handle",
    [
        "@Dog",
        "＠dog",
        ".@dog",
        "w/@dog",
        "x@dog",
        "@the.dog",
        "@a-dog",
        "/u/dog",
        "@Big Dog",
        "@dog (the real dog)",
        "&#64;dog",
        "https://x.com/dog/1",
    ],
)
def test_no_form_of_a_handle_stays_in_the_text(handle):
    post = {"post_id": 1, "author": "a", "text": f"hello {handle} there", "mentions": "big dog|dog (the real dog)"}
    table = read_table("posts", [post])
    (text,) = History.of(table).texts(table)
    assert "dog" not in text.lower() and text.endswith(" there")


def test_names_in_plain_words_are_pointed_out(world):
    posts = [{"post_id": i, "author": "a", "text": f"Hi Al B{i % 2}", "mentions": f"al b{i % 2}"} for i in range(30)]
    assert "100% of the posts name" in world.train("nb", posts).metrics["test"]["notes"][-1]


@pytest.mark.parametrize("variant", ["relevance", "coa", "nb"])
def test_handles_and_labels_do_not_change_a_prediction(world, variant):
    run = world.train(variant, refit=False, epochs=1)
    drafts = [post | {"text": post["text"].partition("@")[0]} for post in world.new_posts]
    mislabelled = [post | {"text": post["text"] + " @boat", "mentions": ["cake"]} for post in drafts]
    plain, *others = (
        [(row["users"], row["scores"]) for row in run.predict(posts)]
        for posts in (drafts, world.new_posts, mislabelled)
    )
    assert others == [plain, plain]


@pytest.mark.parametrize("variant", ["relevance", "coa"])
def test_the_test_part_gives_no_candidates_counts_or_words(world, variant):
    cut = len(world.posts) - round(0.1 * len(world.posts))
    other = world.posts[:cut] + [post | {"text": "secret secret @stranger"} for post in world.posts[cut:]]
    first, second = (world.train(variant, posts, refit=False, epochs=1) for posts in (world.posts, other))
    for name in ("weights.safetensors", "vocabulary.json"):
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes()
    assert second.metrics["test"]["metrics"]["coverage"] == 0


@pytest.mark.parametrize("by_time", [True, False])
def test_a_training_post_is_in_none_of_its_own_evidence(world, run, by_time):
    scorer, table = run.model.scorer, read_table("posts", world.posts)
    history = scorer.history
    parts = list(history.training_views(by_time))
    assert sorted(np.concatenate([posts for posts, _ in parts])) == history.labelled_posts.tolist()
    for posts, view in parts:
        assert not view.visible[posts].any()
        assert not by_time or not view.visible[posts.min() :].any()
        assert view.mention_counts.sum() == view.visible[history.mention_posts].sum()
        queries = Queries(table.take(posts), view, scorer.config)
        evidence = scorer.evidence_builder(view).build(scorer.posts[posts], queries.authors, queries.candidates)
        assert view.visible[evidence.memory_posts[evidence.memory_posts >= 0]].all()


def test_mentions_that_nothing_predicts_are_not_learned(world):
    """Each post has words of its own and a random user: only a leak could lower the training loss."""
    rng = np.random.default_rng(0)
    posts = [
        {"post_id": i, "author": f"a{i % 4}", "text": f"w{i} w{i} v{i}", "mentions": [f"u{rng.integers(5)}"]}
        for i in range(400)
    ]
    run = world.train(posts=posts, min_count=1, encoder=None, validation_share=0, refit=False, epochs=3)
    assert run.metrics["curves"]["camn"][-1]["loss"] > 0.9 * np.log(5)


def test_a_known_post_is_ranked_without_itself(world):
    posts = [*world.posts, world.posts[-1] | {"post_id": "only", "text": "Once @stranger"}]
    run = world.train(posts=posts, epochs=1)
    assert "stranger" not in run.predict(posts[-1:], top=50)[0]["users"]
    assert "stranger" in run.predict([posts[-1] | {"post_id": "next"}], top=50)[0]["users"]
    assert "1 of these 1 rows were trained on" in run.evaluate(posts[-1:]).notes[-1]


def test_candidates_are_the_authors_own_then_popular_users():
    mentions = [("a", "x"), ("a", "y"), ("a", "y"), ("a", "z"), ("a", "a"), ("b", "z"), ("b", "a"), ("c", "z")]
    rows = [{"post_id": i, "author": author, "text": f"@{user}"} for i, (author, user) in enumerate(mentions)]
    history = History.of(read_table("posts", rows))

    def listed(author, least=0, most=9):
        config = CamnConfig(variant="nb", min_candidates=least, max_candidates=most, new_author_candidates=2)
        candidates = choose_candidates(history.full_view, history.numbers([author]), config)
        return [
            history.users[user] + "*" * bool(own) for user, own in zip(candidates.users, candidates.is_own, strict=True)
        ]

    assert listed("a", least=9) == ["y*", "z*", "x*"]
    assert listed("a", most=2) == ["y*", "z*"]
    assert listed("c", least=2) == ["z*", "y"]
    assert listed("nobody") == ["z", "y"]
