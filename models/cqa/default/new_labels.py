"""The labels that an update brings: answerers who become experts, and categories that the run cannot assign."""

from collections import Counter
from itertools import chain

import numpy as np

from models.cqa.config import CqaConfig
from models.cqa.default.features import id_number
from models.cqa.default.questions import LabelledQuestions
from models.cqa.labels import CATEGORIES, EXPERTS, Labels, labels_of, min_answers
from stores.tables import Table

# A newcomer needs months to reach the usual cut-off of a large forum, so answering this often lately is enough.
RECENT_QUESTIONS = 200
RECENT_ANSWERS = 5


def new_experts(table: Table, questions: LabelledQuestions, experts: Labels, config: CqaConfig) -> list[str]:
    """The table's answerers who now have enough answers to be experts, the most active first.

    `questions` already includes those of the table.
    """
    rows = np.flatnonzero(questions.is_known[EXPERTS])
    oldest_first = rows[np.argsort(questions.created_at[rows], kind="stable")]
    answerers = questions.features.answerers[oldest_first]
    all_answers = Counter(chain.from_iterable(answerers))
    recent_answers = Counter(chain.from_iterable(answerers[-RECENT_QUESTIONS:]))
    needed = min_answers(all_answers.total(), config)
    needed_recently = config.min_expert_answers or RECENT_ANSWERS

    answer_counts = {}
    for user in experts.unknown(chain.from_iterable(labels_of(EXPERTS, table))):
        number = id_number(user)
        if all_answers[number] >= needed or recent_answers[number] >= needed_recently:
            answer_counts[user] = all_answers[number]
    return sorted(answer_counts, key=lambda user: (-answer_counts[user], user))


def count_dropped_categories(table: Table, is_replacement: np.ndarray, categories: Labels) -> dict[str, int]:
    """`categories.dropped`, with the table's questions counted for each category that the run cannot assign.

    A row that replaces an earlier one may have been counted already, so it counts only for categories that are new.
    """
    dropped = Counter(categories.dropped)
    spellings = {name.casefold(): name for name in dropped}
    for names, replaces in zip(labels_of(CATEGORIES, table), is_replacement, strict=True):
        for name in categories.unknown(names):
            spelling = spellings.setdefault(name.casefold(), name)
            if not replaces or spelling not in categories.dropped:
                dropped[spelling] += 1
    return dict(dropped)
