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
PAPER_CATEGORY_QUESTIONS = 5000  # the paper keeps a category with this many questions
PAPER_EXPERT_ANSWERS = 50  # and an expert with more answers than this
CATEGORY_SHARE = 1 / 200  # of all questions, as the paper's 5,000 are of its million
EXPERT_SHARE = 1 / 400  # of all answers
MIN_QUESTIONS = 5  # with a label, to train a task
ALONE_SHARE = 0.1  # a parent is never assigned without a child if a smaller share of its questions had it so


@dataclass
class Labels:
    """A task's categories or experts. The commonest in training come first, and those that updates added come last."""

    task: str
    names: list[str]
    counts: list[int]  # how many training questions have each label
    alone: list[int]  # how many of those have none of its subcategories
    dropped: dict[str, int] = field(default_factory=dict)  # the counts of the categories that were too rare to keep
    alone_share: float = 0.1  # runs of format 1 saved none, and were trained with this

    @classmethod
    def choose(cls, task: str, table: Table, config: CqaConfig) -> "Labels":
        """The labels that are common enough in a training table. Names that differ only in case are one label."""
        rows = labels_of(task, table)
        counts: Counter[str] = Counter()
        for names in rows:
            counts.update({name.casefold() for name in names})
        spellings = _commonest_spellings(rows)
        # Ties are broken by name, which also puts a parent before its children.
        keys = sorted(counts, key=lambda key: (-counts[key], key))
        if task == CATEGORIES:
            needed = min_questions(len(table), config)
            kept = [key for key in keys if counts[key] >= needed]
            dropped = {spellings[key]: counts[key] for key in keys if counts[key] < needed}
        else:
            needed = min_answers(counts.total(), config)
            kept = [key for key in keys if counts[key] >= needed][: config.max_experts]
            dropped = {}
        labels = cls(
            task,
            names=[spellings[key] for key in kept],
            counts=[counts[key] for key in kept],
            alone=[],
            dropped=dropped,
            alone_share=ALONE_SHARE,
        )
        labels.alone = labels._count_alone(labels._mask_rows(rows)).tolist()
        return labels

    def __len__(self) -> int:
        return len(self.names)

    def mask(self, names: Iterable[str]) -> np.ndarray:
        """(labels,) booleans: whether each label is among these names."""
        return self._mask_rows([names])[0]

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Those of these names that are not labels, each once."""
        return [name for name in dict.fromkeys(names) if name.casefold() not in self._numbers]

    def extended(self, names: list[str]) -> "Labels":
        """A copy with more labels, which no question has yet."""
        zeros = [0] * len(names)
        return replace(self, names=self.names + names, counts=self.counts + zeros, alone=self.alone + zeros)

    def recounted(self, before: np.ndarray, after: np.ndarray) -> "Labels":
        """A copy whose counts lose the questions of one `matrix` and gain those of another."""
        counts = self.counts + after.sum(0) - before.sum(0)
        alone = self.alone + self._count_alone(after) - self._count_alone(before)
        return replace(self, counts=counts.tolist(), alone=alone.tolist())

    def matrix(self, table: Table) -> np.ndarray:
        """(questions, labels) booleans: the true labels. Of a dropped category, only its parent remains."""
        return self._mask_rows(labels_of(self.task, table))

    def true_names(self, table: Table) -> list[list[str]]:
        """Each question's labels, including those that were not kept. The kept ones are spelled as in `names`."""
        spellings = {name.casefold(): name for name in self.names}
        return [[spellings.get(name.casefold(), name) for name in row] for row in labels_of(self.task, table)]

    def is_asker(self, table: Table) -> np.ndarray:
        """(questions, labels) booleans: whether the label is an expert who asked the question."""
        if self.task != EXPERTS:
            return np.zeros((len(table), len(self)), dtype=bool)
        return self._mask_rows([[author] if author else [] for author in authors(table)])

    @cached_property
    def children(self) -> dict[int, list[int]]:
        """The children of each category that has any, from the top of the hierarchy down."""
        children: dict[int, list[int]] = {}
        if self.task == CATEGORIES:
            for path, number in sorted(self._numbers.items()):
                parent_path = path.rpartition(SEPARATOR)[0]
                if parent_path in self._numbers:
                    children.setdefault(self._numbers[parent_path], []).append(number)
        return children

    def raise_parents(self, scores: np.ndarray) -> np.ndarray:
        """A copy of the scores in which each category is at least as likely as any of its children."""
        scores = scores.copy()
        for parent, children in reversed(self.children.items()):
            scores[:, parent] = scores[:, [parent, *children]].max(1)
        return scores

    def assign(self, scores: np.ndarray, threshold: float) -> np.ndarray:
        """(questions, labels) booleans: the categories that reach the threshold, and always the best one.

        A parent that askers hardly ever choose by itself is assigned together with its best child.
        """
        assigned = scores >= threshold
        assigned[np.arange(len(scores)), scores.argmax(1)] = True
        for parent, children in self.children.items():
            if self.alone[parent] < self.alone_share * self.counts[parent]:
                rows = np.flatnonzero(assigned[:, parent])
                child_scores = scores[rows][:, children]
                best_children = np.array(children)[child_scores.argmax(1)]
                assigned[rows, best_children] = True
        return assigned

    def _count_alone(self, matrix: np.ndarray) -> np.ndarray:
        """How many questions have each label and none of its children."""
        is_alone = matrix.copy()
        for parent, children in self.children.items():
            is_alone[:, parent] &= ~matrix[:, children].any(1)
        return is_alone.sum(0)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name.casefold(): number for number, name in enumerate(self.names)}

    def _mask_rows(self, rows: Sequence[Iterable[str]]) -> np.ndarray:
        numbers = self._numbers
        masks = np.zeros((len(rows), len(self)), dtype=bool)
        for row, names in enumerate(rows):
            for key in map(str.casefold, names):
                if key in numbers:
                    masks[row, numbers[key]] = True
        return masks


def min_questions(questions: int, config: CqaConfig) -> int:
    """How many questions a category needs in order to be kept, in a table of this many."""
    scaled = min(PAPER_CATEGORY_QUESTIONS, math.ceil(CATEGORY_SHARE * questions))
    return config.min_category_questions or max(2, scaled)


def min_answers(answers: int, config: CqaConfig) -> int:
    """How many answers a user needs in order to be an expert, in a table with this many."""
    scaled = min(PAPER_EXPERT_ANSWERS, int(EXPERT_SHARE * answers)) + 1
    return config.min_expert_answers or max(2, scaled)


def choose_tasks(table: Table, config: CqaConfig) -> dict[str, Labels]:
    """The labels of each task that this table has enough of."""
    wanted = list(COLUMNS) if config.tasks == "both" else [config.tasks]
    tasks = {}
    for task in wanted:
        labels = Labels.choose(task, table, config)
        labelled_questions = labels.matrix(table).any(1).sum()
        if labelled_questions >= MIN_QUESTIONS:
            tasks[task] = labels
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
    return [_with_ancestors(categories) for categories in table["categories"]]


def known_rows(task: str, table: Table) -> np.ndarray:
    """The rows whose labels are known. A question with no category is unlabelled, but one with no answerer is known."""
    if task == CATEGORIES or COLUMNS[task] not in table:
        return np.flatnonzero([bool(row) for row in labels_of(task, table)])
    return np.flatnonzero(table.arrow["answerers"].is_valid().to_numpy())  # null if imported without the column


def authors(table: Table) -> list[str | None]:
    return table["author"] if "author" in table else [None] * len(table)


def _with_ancestors(categories: list[str]) -> list[str]:
    """["A > B", "A > C"] gives ["A", "A > B", "A > C"]."""
    paths = []
    for category in categories:
        parts = category.split(SEPARATOR)
        paths += [SEPARATOR.join(parts[: depth + 1]) for depth in range(len(parts))]
    return list(dict.fromkeys(paths))


def _commonest_spellings(rows: list[list[str]]) -> dict[str, str]:
    """The commonest spelling of each name, by its case-folded form."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(chain.from_iterable(rows)).most_common():
        spellings.setdefault(name.casefold(), name)
    return spellings
