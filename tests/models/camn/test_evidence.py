"""The default's evidence, against a pair-by-pair reading of what it means."""

from dataclasses import replace

import numpy as np
import pytest

from models.camn.candidates import choose_candidates
from models.camn.config import configure
from models.camn.default import blocks
from models.camn.default.constants import Constants
from models.camn.default.evidence import EvidenceBuilder
from models.camn.default.vectoriser import Vectoriser
from models.camn.history import History, View, mentions_of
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
