"""Measures the agreement of sheets (the paper's Table 1), and counts their labels (its Tables 2 and 3, Figure 2)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from models.possession.labels import TASKS, PairLabels

EXISTENCE_AND_TYPE = "existence and type"  # the paper measures these two as one choice
EXISTENCE_AND_TYPE_LABELS = ("alienable", "control", "never", "unk")
ALL = "all"

# A group of pairs -> task -> label -> count. The groups are ALL and each of EXISTENCE_AND_TYPE_LABELS.
Distribution = dict[str, dict[str, dict[str, int]]]


@dataclass
class Agreement:
    """Says how far two sheets agree on one task, over the pairs that both have labelled for it."""

    sheets: tuple[str, str]
    task: str
    pairs: int
    observed: float
    kappa: float | None  # Cohen's; there is none where both sheets use one and the same label throughout


@dataclass
class LabelSummary:
    """Holds the figures that the `labels` command prints."""

    pairs: int
    distribution: Distribution
    agreement: list[Agreement] = field(default_factory=list)
    disputed: int = 0  # pairs with a label that was left empty because sheets disagree

    def __str__(self) -> str:
        parts = [self._distribution_table()] if self.pairs else []
        if self.agreement:
            parts.append(self._agreement_table())
        if self.disputed:
            parts.append(
                f"The sheets disagree on {self.disputed:,} pairs, and those labels are left empty. To settle them, "
                "write them out with --disputes FILE.csv, fill that sheet in, and give it as --settled."
            )
        return "\n\n".join([*parts, f"{self.pairs:,} pairs have labels."])

    def _distribution_table(self) -> str:
        rows = [["label", *self.distribution]]
        for task, labels in TASKS.items():
            if not any(self.distribution[ALL][task].values()):
                continue
            for label in labels:
                cells = [_count_and_share(group[task], label) for group in self.distribution.values()]
                rows.append([f"{task} {label}", *cells])
        return _aligned(rows)

    def _agreement_table(self) -> str:
        rows = [["sheets", "task", "pairs", "agreement", "kappa"]]
        for found in self.agreement:
            kappa = "undefined" if found.kappa is None else f"{found.kappa:.2f}"
            rows.append([", ".join(found.sheets), found.task, f"{found.pairs:,}", f"{found.observed:.1%}", kappa])
        return _aligned(rows)


def distribution(pairs: Sequence[PairLabels]) -> Distribution:
    groups = {ALL: pairs}
    for label in EXISTENCE_AND_TYPE_LABELS:
        groups[label] = [pair for pair in pairs if _label(pair, EXISTENCE_AND_TYPE) == label]
    return {name: _counts(group) for name, group in groups.items()}


def agreements(sheets: Mapping[str, Mapping[str, PairLabels]]) -> list[Agreement]:
    """The agreement of every two sheets on each task that they share. A sheet holds labels by pair_id."""
    found = []
    for first, second in combinations(sheets, 2):
        shared_ids = sheets[first].keys() & sheets[second].keys()
        shared_pairs = [(sheets[first][pair_id], sheets[second][pair_id]) for pair_id in shared_ids]
        for task in (EXISTENCE_AND_TYPE, *TASKS):
            choices = [(_label(one, task), _label(other, task)) for one, other in shared_pairs]
            complete_choices = [(one, other) for one, other in choices if one and other]
            if complete_choices:
                found.append(_agreement((first, second), task, complete_choices))
    return found


def _agreement(sheets: tuple[str, str], task: str, choices: list[tuple[str, str]]) -> Agreement:
    first_counts = Counter(one for one, _ in choices)
    second_counts = Counter(other for _, other in choices)
    observed = sum(one == other for one, other in choices) / len(choices)
    by_chance = sum(first_counts[label] * second_counts[label] for label in first_counts) / len(choices) ** 2
    kappa = (observed - by_chance) / (1 - by_chance) if by_chance < 1 else None
    return Agreement(sheets, task, len(choices), observed, kappa)


def _label(pair: PairLabels, task: str) -> str | None:
    if task == EXISTENCE_AND_TYPE:
        return pair["type"] if pair["existence"] == "yes" else pair["existence"]
    return pair[task]


def _counts(pairs: Sequence[PairLabels]) -> dict[str, dict[str, int]]:
    by_task = {}
    for task, labels in TASKS.items():
        counts = Counter(pair[task] for pair in pairs)
        by_task[task] = {label: counts[label] for label in labels}
    return by_task


def _count_and_share(counts: dict[str, int], label: str) -> str:
    total = sum(counts.values())
    return f"{counts[label]:,} ({counts[label] / total:.1%})" if total else ""


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
