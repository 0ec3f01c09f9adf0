"""The numbers that the default's trained weights depend on. A run keeps its own, so these can be retuned."""

from collections.abc import Sequence
from dataclasses import dataclass

PROMPTS = 2  # that a picture is matched with for each category: its whole path, and a photo of its last part


@dataclass(frozen=True, kw_only=True)
class Constants:
    """Those of a new run, unless given."""

    stem: int = 5  # letters kept of a word: a stemmer that works in most languages
    block_weights: Sequence[float] = (0.53, 0.76, 0.38)  # of words, stems and the title; their squares sum to 1
    whole_weight: float = 0.82  # of the two sentence embeddings; likewise
    title_weight: float = 0.57
    # Categories follow the text closely and experts loosely, so each probe is fitted both ways.
    penalties: Sequence[float] = (1.5, 12.0)
    neighbours: int = 128
    temperature: float = 0.07  # of the neighbours' votes
    # The temperatures at which the nearest questions with a label count, by words, meaning and picture.
    closeness: Sequence[float] = (0.05, 0.07, 0.03)
    common_share: float = 0.05  # of questions; a word in more is left out of that search, which it would slow
    recent: Sequence[int] = (30, 200)  # questions before this one
    # An expert's chance is halved once they have missed this many of their usual answers in a row. 0 for never.
    fading: float = 5.0
    picture_prompts: bool = True
    hidden: int = 32  # units in each of the network's parts
    largest: float = 8.0  # standard deviations that one piece of evidence can count for

    @property
    def text_kinds(self) -> int:
        """Probes on words and meaning, neighbours, threads, recent questions, names, closeness, absence."""
        always = 2 * len(self.penalties) + 1 + 2 + len(self.recent) + 4
        return always + 2 * bool(self.closeness) + 2 * bool(self.fading)

    @property
    def picture_kinds(self) -> int:
        """Probes, closeness, and the matches with a category's name."""
        return len(self.penalties) + bool(self.closeness) + PROMPTS * self.picture_prompts


# Runs of format 1 recorded none, and were all trained with these.
FORMAT_1 = {
    "stem": 5,
    "block_weights": (0.53, 0.76, 0.38),
    "whole_weight": 0.82,
    "title_weight": 0.57,
    "penalties": (1.5, 12.0),
    "neighbours": 128,
    "temperature": 0.07,
    "closeness": (),
    "common_share": 0,
    "picture_prompts": False,
    "recent": (30, 200),
    "fading": 0,
    "hidden": 32,
    "largest": 8.0,
}
