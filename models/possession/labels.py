"""The six tasks and their labels. Type and the three anchors have a label only where existence is yes."""

from collections.abc import Mapping

import numpy as np

from stores.errors import InputError

YES_NO = ("yes", "no")
TASKS = {
    "existence": ("yes", "never", "unk"),
    "type": ("alienable", "control"),
    "before": YES_NO,
    "during": YES_NO,
    "after": YES_NO,
    "interest": YES_NO,
}
ONLY_IF_POSSESSED = ("type", "before", "during", "after")
NOT_POSSESSED = ("never", "unk")  # labels of existence
UNLABELLED = -1

# Spreadsheets and people write these too.
YES_SPELLINGS = ("y", "true", "1", "1.0")
NO_SPELLINGS = ("no", "n", "false", "0", "0.0")

PairLabels = dict[str, str | None]  # task -> one pair's label, or None
Labels = dict[str, np.ndarray]  # task -> an index into TASKS[task] for each pair, or UNLABELLED
LabelCounts = dict[str, np.ndarray]  # task -> how many pairs have each label
Scores = dict[str, np.ndarray]  # task -> (pairs, labels); only the tasks that were trained


def checked_labels(cells: Mapping[str, str | None], place: str) -> PairLabels:
    """One row's six labels in their standard spelling. Cells are lower-case, or None if empty."""
    labels = {task: _standard_spelling(task, cells.get(task), place) for task in TASKS}
    if labels["existence"] in NOT_POSSESSED:
        for task in ONLY_IF_POSSESSED:
            if labels[task] not in (None, "no"):
                raise InputError(
                    f"{place}: {task} is {labels[task]}, but existence is {labels['existence']}. "
                    "Type and anchors describe a possession: empty them, or set existence to yes."
                )
            labels[task] = None
    return labels


def _standard_spelling(task: str, cell: str | None, place: str) -> str | None:
    if cell is None or cell in TASKS[task]:
        return cell
    word = cell.removeprefix(task).lstrip("_ ")  # the paper writes interest_yes
    if word in YES_SPELLINGS:
        word = "yes"
    elif word in NO_SPELLINGS:
        word = "never" if task == "existence" else "no"
    elif word == "unknown":
        word = "unk"
    if word not in TASKS[task]:
        raise InputError(
            f"{place}, column {task}: {cell[:40]!r} is not a label. "
            f"Write {' or '.join(TASKS[task])}, or leave the cell empty."
        )
    return word


def label_counts(labels: np.ndarray, task: str) -> np.ndarray:
    return np.bincount(labels[labels != UNLABELLED], minlength=len(TASKS[task]))


def balanced_weights(counts: np.ndarray) -> np.ndarray:
    """A weight for each label that gives all of them the same total, and 0 for absent ones."""
    is_present = counts > 0
    total_of_each = counts.sum() / max(is_present.sum(), 1)
    return np.where(is_present, total_of_each / np.maximum(counts, 1), 0)
