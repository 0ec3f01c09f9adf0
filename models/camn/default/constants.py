"""The numbers that the default scorer's trained weights depend on. A run saves its own, so these can be retuned.

A post's age is the share of posts that came after it, so that the half-lives suit any pace of posting.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Constants:
    """One run's constants. The values here are those of a new run."""

    half_lives: Sequence[float] = (0.03, 0.12, 0.4)  # of a mention's weight in the counts
    half_lives_in_days: Sequence[float] = (5, 30, 180)  # likewise, before the author's last post
    typical_half_life: float = 0.05  # of a post's weight in what its author has lately written about
    recent: float = 0.1  # the half-life of a post's weight in the recent matches
    # A query is compared with a bounded number of posts for each candidate, so the work is linear in the table's size.
    mentions_kept: int = 400  # the latest posts that mention the candidate
    own_kept: int = 20  # the author's latest posts that mention the candidate, however old they are
    written_kept: int = 200  # the latest posts that the candidate wrote
    shortest_name: int = 4  # letters that a word needs to count as part of a user's name
    longest_name: int = 30  # letters of a user's name that are searched for words
    hidden: int = 64  # units in the network's hidden layer
    extended: bool = True  # adds ties, post forms, term odds and the list's context; format 1, PMPR and CAR lack them
    parts: int = 20  # the training posts are cut into so many by time, and each part sees only the earlier ones
    leading: int = 40  # the first candidates of a list; they give its context, and all of them are trained on
    smoothing: int = 1000  # terms drawn from all posts that are mixed into each user's term counts
    periods: int = 30  # an author's posts are cut into so many; a conversation falls in one, and a lasting tie in many
    largest_group: int = 8  # a post that mentions more users than this says little about any two of them


# Runs of format 1 saved no constants, and were all trained with these.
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
