"""The default's evidence, against a pair-by-pair reading of what it means."""

from dataclasses import replace

import numpy as np
import pytest

from models.camn.candidates import choose_candidates
from models.camn.config import configure
from models.camn.default import blocks
from models.camn.default.constants import Constants
from models.camn.default.evidence import EvidenceBuilder
from models.camn.default.names import name_shares
from models.camn.default.typicality import typicality
from models.camn.default.vectoriser import Vectoriser
from models.camn.default.vectors import DenseChannel
from models.camn.history import History, View, mentions_of
from models.camn.queries import Queries
from models.resources import Resources
from stores.tables import read_table


@pytest.mark.parametrize("cells", [50, 200_000])
def test_matches_and_counts_are_those_of_each_pairs_own_visible_posts(cells, monkeypatch, tmp_path):
    monkeypatch.setattr(blocks, "BLOCK_CELLS", cells)
    rng = np.random.default_rng(0)
    rows = [
        {"post_id": i, "author": f"u{rng.integers(4)}", "text": " ".join(f"w{n}" for n in rng.integers(20, size=5))}
        | {"mentions": [f"u{user}" for user in rng.choice(7, rng.integers(4), replace=False)]}
        for i in range(150)
    ]
    table = read_table("posts", rows)
    history, mentions, authors = History.of(table), mentions_of(table), table["author"]
    config = replace(configure("default", "car"), min_candidates=5, max_candidates=9, new_author_candidates=5)
    posts = Vectoriser(config, Resources(tmp_path, "cpu")).fit(table, history)
    view, asked = View(history, np.arange(150) < 140), np.arange(140, 150)
    candidates = choose_candidates(view, history.authors[asked], config)
    constants = Constants(mentions_kept=12, own_kept=4, written_kept=9)
    builder = EvidenceBuilder(view, posts, posts.lexical["words"][:8], True, 2, constants)
    found = builder.build(posts[asked], history.authors[asked], candidates)
    similar = (posts.lexical["words"] @ posts.lexical["words"].T).toarray()

    for pair, query in enumerate(asked[candidates.queries]):
        author, user = authors[query], history.users[candidates.users[pair]]
        naming = [post for post in range(140) if user in mentions[post]]
        own = [post for post in naming if authors[post] == author]
        together = [
            post for post in range(140) if author in mentions[post] and user in (authors[post], *mentions[post])
        ]
        remembered = {
            "own": [post for post in own if post in own[-4:] + naming[-12:]],
            "other": [post for post in naming[-12:] if post not in own],
            "written": [post for post in range(140) if authors[post] == user][-9:],
            "together": together[-4:],
        }
        expected = {f"{kind} mean words": similar[query, of].sum() / (len(of) + 1) for kind, of in remembered.items()}
        expected["together"] = np.log(0.1 + len(together))
        expected["mentions alone"] = np.log(0.1 + sum(1 / len(mentions[post]) for post in own))
        features = dict(zip(found.names, found.features[pair].tolist(), strict=True))
        assert {name: features[name] for name in expected} == pytest.approx(expected, abs=3e-3)
        assert set(found.memory_posts[pair, :2]) - {-1} <= set(remembered["own"])


def features_of(rows, draft):
    """By candidate, the features that a history of these rows gives the draft."""
    table, drafts = read_table("posts", rows), read_table("posts", [draft | {"post_id": "draft"}])
    history, config = History.of(table), replace(configure("default", None), encoder=None, min_count=1)
    vectoriser = Vectoriser(config, Resources(device="cpu"))
    posts = vectoriser.fit(table, history)
    names = name_shares(history.users, vectoriser.lexicons["words"].numbers, Constants())
    queries = Queries(drafts, history.full_view, config)
    builder = EvidenceBuilder(history.full_view, posts, names, True, 1, Constants())
    found = builder.build(vectoriser.transform(drafts, history), queries.authors, queries.candidates)
    return {
        history.users[user]: dict(zip(found.names, features.tolist(), strict=True))
        for user, features in zip(queries.candidates.users, found.features, strict=True)
    }


def test_a_hashtag_matches_the_name_that_it_runs_together():
    rows = [
        {"post_id": 1, "author": "a", "text": "our Café Relief Act with @x"},
        {"post_id": 2, "author": "a", "text": "some relief at the café with @y"},
    ]
    features = features_of(rows, {"author": "a", "text": "pass the #Cafe\u0301ReliefAct"})
    assert features["x"]["own best words"] == 0
    assert [features[user]["own best capitals"] for user in "xy"] == pytest.approx([1, 0], abs=1e-3)


def test_days_are_counted_back_from_the_authors_own_last_post():
    written = [("a", "@x", "01-01"), ("a", "@y", "01-26"), ("a", "hi", "01-31"), ("b", "@x", "12-01")]
    rows = [
        {"post_id": day, "author": author, "text": text, "created_at": f"2024-{day}"} for author, text, day in written
    ]
    features = features_of(rows, {"author": "a", "text": "hi"})
    assert [features["x"]["30 days"], features["y"]["5 days"]] == pytest.approx([np.log(0.1 + 0.5)] * 2, abs=1e-3)


def test_typicality_is_a_posts_cosine_with_its_own_authors_visible_posts():
    history = History.of(read_table("posts", [{"post_id": i, "author": a, "text": "x"} for i, a in enumerate("aaaab")]))
    embeddings = DenseChannel.of(np.eye(2)[[0, 0, 1, 1, 1]], np.arange(5), 5)
    view = View(history, np.arange(5) != 3)
    assert typicality(view, embeddings, np.ones(5)) == pytest.approx([2 / 5**0.5, 2 / 5**0.5, 1 / 5**0.5, 0, 1])
