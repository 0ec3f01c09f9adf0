"""The numbers that the default ranker's trained weights depend on. A run keeps its own, so these can be retuned."""

from collections.abc import Sequence
from dataclasses import dataclass

HALF_LIVES = (0.03, 0.12, 0.4)  # as shares of the history's posts, so that they suit any pace of posting


@dataclass(frozen=True, kw_only=True)
class Constants:
    """Those of a new run, unless given."""

    half_lives: Sequence[float] = HALF_LIVES
    # A candidate's memory is bounded, which keeps the work linear in the table's size.
    mentions_kept: int = 400  # the latest posts that mention the candidate,
    own_kept: int = 20  # and the latest by the query's author among the older ones,
    written_kept: int = 200  # and the latest that the candidate wrote
    shortest_name: int = 4  # letters of a word that counts as part of a user's name
    longest_name: int = 30
    hidden: int = 64  # units of the network's head
    extended: bool = True  # with ties, wording and each list's context, which format 1, PMPR and CAR lack
    parts: int = 20  # of the training posts, by time; the more, the more posts find their user among earlier ones
    leading: int = 40  # the first candidates of a list, which give its context and are all trained on
    recent: float = 0.1  # the half-life of a match
    smoothing: int = 1000  # terms of all posts that are mixed into a user's wording
    periods: int = 30  # of an author's posts; a conversation falls in one, and a lasting tie in many
    largest_group: int = 8  # users in a post, beyond which it says little about any two of them


# Runs of format 1 recorded none, and were all trained with these.
FORMAT_1 = {
    "half_lives": (0.03, 0.12, 0.4),
    "mentions_kept": 400,
    "own_kept": 20,
    "written_kept": 200,
    "shortest_name": 4,
    "longest_name": 30,
    "hidden": 64,
    "extended": False,
    "recent": 0.1,
    "largest_group": 8,
}
