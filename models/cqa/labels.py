"""The two tasks' labels: which categories and experts are kept, and which of them each question has."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from models.cqa.config import CqaConfig
from stores.errors import InputError
from stores.tables import Table

CATEGORIES, EXPERTS = "categories", "experts"
COLUMNS = {CATEGORIES: "categories", EXPERTS: "answerers"}
SEPARATOR = " > "
PAPER_CATEGORY_QUESTIONS, PAPER_EXPERT_ANSWERS = 5000, 50
CATEGORY_SHARE = 1 / 200  # of questions: the paper's 5,000 in a million
EXPERT_SHARE = 1 / 400  # of answers
MIN_QUESTIONS = 5  # with a label, to train a task
ALONE_SHARE = 0.1  # of a parent's questions; with fewer that have no child, it is never assigned alone


@dataclass
class Labels:
    """A task's categories or experts, the commonest in training first, and then the experts that updates added."""

    task: str
    names: list[str]
    counts: list[int]  # training questions with each
    alone: list[int]  # of those, the ones with none of its subcategories
    dropped: dict[str, int] = field(default_factory=dict)  # categories too rare to keep, and their training questions
    alone_share: float = 0.1  # as in runs of format 1, which recorded none

    @classmethod
    def choose(cls, task: str, table: Table, config: CqaConfig) -> "Labels":
        written = labels_of(task, table)
        counts = Counter(chain.from_iterable({name.casefold() for name in row} for row in written))
        # Among equals by name, which also puts a parent before its children.
        keys = sorted(counts, key=lambda key: (-counts[key], key))
        if task == CATEGORIES:
            keys = [key for key in keys if counts[key] >= least_questions(len(table), config)]
        else:
            least = least_answers(counts.total(), config)
            keys = [key for key in keys if counts[key] >= least][: config.max_experts]
        spellings = {name.casefold(): name for name, _ in reversed(Counter(chain(*written)).most_common())}
        labels = cls(task, [spellings[key] for key in keys], [counts[key] for key in keys], [], alone_share=ALONE_SHARE)
        if task == CATEGORIES:
            rare = sorted(counts.keys() - keys, key=lambda key: (-counts[key], key))
            labels.dropped = {spellings[key]: counts[key] for key in rare}
        labels.alone = labels._alone(labels.matrix(table)).tolist()
        return labels

    def __len__(self) -> int:
        return len(self.names)

    def among(self, names: Iterable[str]) -> np.ndarray:
        """(labels,) booleans."""
        return self._mark([names])[0]

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Those of these names that are not kept, each once."""
        return [name for name in dict.fromkeys(names) if name.casefold() not in self._numbers]

    def extended(self, names: list[str]) -> "Labels":
        """With more labels, which no question has yet."""
        zeros = [0] * len(names)
        return replace(self, names=self.names + names, counts=self.counts + zeros, alone=self.alone + zeros)

    def recounted(self, before: np.ndarray, after: np.ndarray) -> "Labels":
        """With the questions of one `matrix` exchanged for those of another."""
        counts = self.counts + after.sum(0) - before.sum(0)
        alone = self.alone + self._alone(after) - self._alone(before)
        return replace(self, counts=counts.tolist(), alone=alone.tolist())

    def matrix(self, table: Table) -> np.ndarray:
        """(questions, labels) booleans. A rare category is left out, so only its parent remains."""
        return self._mark(labels_of(self.task, table))

    def truth(self, table: Table) -> list[list[str]]:
        """Each question's labels, kept or not. Those that are kept are spelled as in `names`."""
        spellings = {name.casefold(): name for name in self.names}
        return [[spellings.get(name.casefold(), name) for name in row] for row in labels_of(self.task, table)]

    def askers(self, table: Table) -> np.ndarray:
        """(questions, labels): where an expert is the question's own author."""
        return self._mark([[author] if author and self.task == EXPERTS else [] for author in authors(table)])

    def families(self) -> dict[int, list[int]]:
        """The children of each category that has any, the top of the hierarchy first."""
        numbers = self._numbers
        families: dict[int, list[int]] = {}
        for key, number in sorted(numbers.items()):
            parent = key.rpartition(SEPARATOR)[0]
            if self.task == CATEGORIES and parent in numbers:
                families.setdefault(numbers[parent], []).append(number)
        return families

    def raise_parents(self, scores: np.ndarray) -> np.ndarray:
        """Scores in which a category is at least as likely as any of its children."""
        scores = scores.copy()
        for parent, children in reversed(self.families().items()):
            scores[:, parent] = scores[:, [parent, *children]].max(1)
        return scores

    def assign(self, scores: np.ndarray, threshold: float) -> np.ndarray:
        """What a forum would file each question under: those above the threshold, and always the best.

        A parent that askers hardly ever choose by itself brings its best child along.
        """
        assigned = scores >= threshold
        assigned[np.arange(len(scores)), scores.argmax(1)] = True
        for parent, children in self.families().items():
            if self.alone[parent] < self.alone_share * self.counts[parent]:
                rows = np.flatnonzero(assigned[:, parent])
                assigned[rows, np.array(children)[scores[rows][:, children].argmax(1)]] = True
        return assigned

    def _alone(self, matrix: np.ndarray) -> np.ndarray:
        alone = matrix.copy()
        for parent, children in self.families().items():
            alone[:, parent] &= ~matrix[:, children].any(1)
        return alone.sum(0)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name.casefold(): number for number, name in enumerate(self.names)}

    def _mark(self, rows: Sequence[Iterable[str]]) -> np.ndarray:
        numbers = self._numbers
        marks = np.zeros((len(rows), len(self)), dtype=bool)
        for row, names in zip(marks, rows, strict=True):
            row[[numbers[key] for key in map(str.casefold, names) if key in numbers]] = True
        return marks


def least_questions(questions: int, config: CqaConfig) -> int:
    """That a category needs, in a table of this many."""
    scaled = min(PAPER_CATEGORY_QUESTIONS, math.ceil(CATEGORY_SHARE * questions))
    return config.min_category_questions or max(2, scaled)


def least_answers(answers: int, config: CqaConfig) -> int:
    """That an expert needs, in a table with this many."""
    scaled = min(PAPER_EXPERT_ANSWERS, int(EXPERT_SHARE * answers)) + 1
    return config.min_expert_answers or max(2, scaled)


def choose_tasks(table: Table, config: CqaConfig) -> dict[str, Labels]:
    """The labels of each task that this table has enough of."""
    wanted = list(COLUMNS) if config.tasks == "both" else [config.tasks]
    chosen = {task: Labels.choose(task, table, config) for task in wanted}
    tasks = {task: labels for task, labels in chosen.items() if labels.matrix(table).any(1).sum() >= MIN_QUESTIONS}
    if not tasks:
        columns = " or ".join(COLUMNS[task] for task in wanted)
        if not any(any(labels_of(task, table)) for task in wanted):
            raise InputError(f"No training question has {columns}. Add such a column, its values joined by | in a CSV.")
        raise InputError(
            f"Fewer than {MIN_QUESTIONS} of the {len(table):,} training questions have {columns} common enough to "
            "learn. Add more questions, or lower min_category_questions or min_expert_answers with --set."
        )
    return tasks


def labels_of(task: str, table: Table) -> list[list[str]]:
    """Each question's categories with their parents, or its answerers other than the asker."""
    if COLUMNS[task] not in table:
        return [[] for _ in range(len(table))]
    if task == EXPERTS:
        pairs = zip(table["answerers"], authors(table), strict=True)
        return [[user for user in users if user != author] for users, author in pairs]
    return [list(dict.fromkeys(chain.from_iterable(map(_lineage, row)))) for row in table["categories"]]


def known_rows(task: str, table: Table) -> np.ndarray:
    """The questions whose labels are known. Having no category is a gap in the labels, but no answerer is a fact."""
    if task == CATEGORIES or COLUMNS[task] not in table:
        return np.flatnonzero([bool(row) for row in labels_of(task, table)])
    return np.flatnonzero(table.arrow["answerers"].is_valid().to_numpy())  # null if imported without the column


def authors(table: Table) -> list[str | None]:
    return table["author"] if "author" in table else [None] * len(table)


def _lineage(category: str) -> list[str]:
    parts = category.split(SEPARATOR)
    return [SEPARATOR.join(parts[: depth + 1]) for depth in range(len(parts))]
