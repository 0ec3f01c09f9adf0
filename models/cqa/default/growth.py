"""What new questions change in a run's labels: who becomes an expert, and what only a full training can learn."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

import numpy as np

from models.cqa.config import CqaConfig
from models.cqa.default.features import number_of
from models.cqa.default.memory import Memory
from models.cqa.labels import CATEGORIES, EXPERTS, Labels, labels_of, least_answers, least_questions
from stores.tables import Table

# A newcomer needs months to reach the usual cut-off of a large forum, so it is enough to answer this often lately.
RECENT_QUESTIONS, RECENT_ANSWERS = 200, 5
NAMES_SHOWN = 5


def new_experts(table: Table, memory: Memory, experts: Labels, config: CqaConfig) -> list[str]:
    """The table's answerers who have earned a place in the pool, the most active first. `memory` has the table."""
    rows = np.flatnonzero(memory.known[EXPERTS])
    answerers = memory.features.answerers[rows[np.argsort(memory.asked[rows], kind="stable")]]
    overall = Counter(chain.from_iterable(answerers))
    recent = Counter(chain.from_iterable(answerers[-RECENT_QUESTIONS:]))
    least = least_answers(overall.total(), config)
    least_recent = config.min_expert_answers or RECENT_ANSWERS
    numbers = {user: number_of(user) for user in experts.unknown(chain.from_iterable(labels_of(EXPERTS, table)))}
    earned = [user for user, number in numbers.items() if overall[number] >= least or recent[number] >= least_recent]
    return sorted(earned, key=lambda user: (-overall[numbers[user]], user))


def count_unknown_categories(table: Table, replaces: np.ndarray, categories: Labels) -> list[str]:
    """Add the table's categories that the run cannot assign to its dropped ones. Gives those never seen before.

    A row that `replaces` another may have been counted already, so it counts only for those.
    """
    spellings = {name.casefold(): name for name in categories.dropped}
    unseen = []
    for names, is_replacement in zip(labels_of(CATEGORIES, table), replaces, strict=True):
        for name in categories.unknown(names):
            spelling = spellings.setdefault(name.casefold(), name)
            if spelling not in categories.dropped:
                unseen.append(spelling)
                categories.dropped[spelling] = 0
            if spelling in unseen or not is_replacement:
                categories.dropped[spelling] += 1
    return unseen


def categories_due(unseen: list[str], categories: Labels, questions: int, config: CqaConfig) -> list[str]:
    """Sentences on the categories that a full training would add, now or once they have more questions."""
    least = least_questions(questions, config)
    common = [name for name, count in categories.dropped.items() if count >= least]
    rare = [name for name in unseen if name not in common]
    sentences = []
    if common:
        sentences.append(f"Only a full `train` can add these categories, which are common enough: {listed(common)}.")
    if rare:
        sentences.append(
            f"These categories are new: {listed(rare)}. A full `train` adds each once it has {least:,} questions."
        )
    return sentences


def listed(names: Iterable[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    more = len(quoted) - NAMES_SHOWN
    return ", ".join(quoted[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
