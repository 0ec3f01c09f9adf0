"""Measures a scorer beside the baselines, and chooses the examples for the report."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from models.camn.arrays import entries
from models.camn.history import History, mentions_of
from models.camn.metrics import TOP, Hits, mention_ratios
from models.camn.queries import Queries
from models.camn.ranking import Ranking
from models.camn.scorer import Scorer
from models.runs.predictions import PLACES, Predictions
from models.runs.results import MODEL, Evaluation, Example
from models.text.words import words
from stores.tables import Table

TASK = "users"
HEADLINES = {"precision@1": "counted", "mrr": "counted", "precision@1 of all": "that mention someone"}
COUNTED_NOTE = "The counted posts are those that mention a candidate whom their author had mentioned before."
POSTS_CHECKED_FOR_NAMES = 1000


def evaluate(
    scorer: Scorer, parts: Iterable[Queries], to_scores: Callable[[np.ndarray], np.ndarray], example_count: int
) -> Evaluation:
    """The results on posts that all mention someone. `to_scores` is as for a Ranking."""
    hits = defaultdict(list)  # by model or baseline
    mention_counts: list[int] = []
    counted_parts = []
    predictions = []
    examples: list[Example] = []
    for queries in parts:
        logits = scorer.score(queries)
        for name, scores in {MODEL: logits, **_baseline_scores(queries)}.items():
            hits[name].append(Hits.of(queries.candidates, queries.truth, scores))
        mention_counts += map(len, mentions_of(queries.table))
        counted_parts.append(_is_counted(queries))
        ranking = Ranking.of(queries, logits, PLACES, to_scores)
        predictions.append(_predictions(queries, ranking))
        if example_count and not examples:
            examples = _examples(scorer, queries, ranking, example_count)

    is_counted = np.concatenate(counted_parts)
    ratios = {name: mention_ratios(Hits.join(hits[name]), np.array(mention_counts), is_counted) for name in hits}
    result = Evaluation.of(ratios)
    result.counts = {"counted": int(is_counted.sum())}
    result.headlines = dict(HEADLINES)
    result.predictions = predictions
    result.examples = examples
    result.notes.append(COUNTED_NOTE)
    return result


def notes_on_plain_names(history: History, labelled: Table) -> list[str]:
    """A warning, if most posts still name the mentioned user once their handles are removed."""
    step = 1 + len(labelled) // POSTS_CHECKED_FOR_NAMES
    sample = labelled.take(np.arange(0, len(labelled), step))
    posts = zip(history.words(sample), mentions_of(sample), strict=True)
    share = np.mean([any(_has_name(post, user) for user in users) for post, users in posts])
    if share <= 0.5:
        return []
    return [
        f"{share:.0%} of the posts name the mentioned user in plain words, so the model can read the "
        "answer. If drafts will not have the name, remove it from the text or write it with an @."
    ]


def _has_name(post: list[str], user: str) -> bool:
    name, _, _server = user.partition("@")
    return f" {' '.join(words(name))} " in f" {' '.join(post)} "


def _baseline_scores(queries: Queries) -> dict[str, np.ndarray]:
    authors = queries.authors[queries.candidates.queries]
    users = queries.candidates.users
    return {
        "most frequent": entries(queries.view.mention_counts, authors, users),
        "most recent": entries(queries.view.last_mentions, authors, users),
    }


def _is_counted(queries: Queries) -> np.ndarray:
    """Marks the queries that mention a candidate whom their author had mentioned."""
    candidates = queries.candidates
    return np.bincount(candidates.queries, queries.truth & candidates.is_own, len(queries)) > 0


def _predictions(queries: Queries, ranking: Ranking) -> Predictions:
    """They include the posts whose user is no candidate, so that calibration allows for that chance."""
    return Predictions(
        task=TASK,
        keys=[{"post_id": post_id} for post_id in queries.table.ids],
        labels=ranking.users,
        scores=ranking.scores,
        predicted=[ranking.best(query, TOP) for query in range(len(queries))],
        truth=mentions_of(queries.table),
        cues=queries.cues,
    )


def _examples(scorer: Scorer, queries: Queries, ranking: Ranking, count: int) -> list[Example]:
    """Counted posts drawn at random, those with a picture first."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(_is_counted(queries)))
    chosen = sorted(shuffled.tolist(), key=lambda query: not queries.table.image_hashes[query])[:count]
    if not chosen:
        return []
    table = queries.table.take(chosen)
    best_users = scorer.history.numbers(ranking.users[chosen, 0].tolist())
    attention = scorer.attention(Queries(table, queries.view, queries.config), best_users)
    return [
        Example(
            id=table.ids[row],
            predicted=ranking.best(chosen[row], TOP),
            truth=truth,
            image_hash=table.image_hashes[row],
            caption=f"by {table['author'][row]}",
            text=table["text"][row],
            **attention[row]._asdict(),
        )
        for row, truth in enumerate(mentions_of(table))
    ]
