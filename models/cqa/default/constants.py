"""The numbers that the default's trained weights depend on. A run saves its own, so these can be retuned."""

from collections.abc import Sequence
from dataclasses import dataclass

PROMPTS = 2  # texts that stand for a category when it is matched with a picture
NAME_MATCHES = 4  # the name's stems and its embedding, each against the whole question and against its title


@dataclass(frozen=True, kw_only=True)
class Constants:
    """The constants of one run. The defaults are those of a new run, and the field names are saved with it."""

    stem: int = 5  # letters kept of a word: a stemmer that works in most languages
    block_weights: Sequence[float] = (0.53, 0.76, 0.38)  # of the three TF-IDF blocks; their squares sum to 1
    whole_weight: float = 0.82  # of the whole question's embedding
    title_weight: float = 0.57  # of the title's embedding; the squares of the two sum to 1
    # Categories follow the text closely and experts loosely, so each probe is fitted with a low and a high penalty.
    penalties: Sequence[float] = (1.5, 12.0)
    neighbours: int = 128
    temperature: float = 0.07  # of the neighbours' votes
    # The temperatures of `Neighbours.closeness` by TF-IDF, by text embedding and by picture. Empty to leave it out.
    closeness: Sequence[float] = (0.05, 0.07, 0.03)
    common_share: float = 0.05  # a word in a larger share of the questions would slow the search, and is left out
    recent: Sequence[int] = (30, 200)  # how many earlier questions count as recent
    # An expert's chance is halved once they have missed this many of their usual answers in a row. 0 for never.
    fading: float = 5.0
    picture_prompts: bool = True  # whether pictures are matched with the categories' names
    hidden: int = 32  # units in each of the network's parts
    largest: float = 8.0  # the network clips each input at this many standard deviations

    @property
    def text_kinds(self) -> int:
        """How many values of evidence come from the text and the history, for each question and label."""
        probes = 2 * len(self.penalties)  # on TF-IDF and on the text embedding
        votes = 1
        history = 2 + len(self.recent)  # the asker's own questions, the threads they joined, and the recent questions
        closeness = 2 if self.closeness else 0
        absence = 2 if self.fading else 0
        return probes + votes + history + NAME_MATCHES + closeness + absence

    @property
    def picture_kinds(self) -> int:
        """How many values of evidence come from the picture, for each question and label."""
        probes = len(self.penalties)
        closeness = 1 if self.closeness else 0
        name_matches = PROMPTS if self.picture_prompts else 0
        return probes + closeness + name_matches


# Runs of format 1 saved no constants, and were all trained with these.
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
