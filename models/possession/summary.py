"""How far sheets agree (the paper's Table 1), and how the labels are distributed (its Tables 2 and 3, Figure 2)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from models.possession.labels import TASKS, PairLabels

KIND = "existence and type"  # the paper measures these two as one choice
KINDS = ("alienable", "control", "never", "unk")
ALL = "all"


@dataclass
class Agreement:
    """Two sheets on one task, over the pairs that both have labelled for it."""

    sheets: tuple[str, str]
    task: str
    pairs: int
    observed: float
    kappa: float | None  # Cohen's; there is none where both sheets use one and the same label throughout


@dataclass
class LabelSummary:
    """What `labels` prints."""

    pairs: int
    distribution: dict[str, dict[str, dict[str, int]]]  # `all` or one of KINDS -> task -> label -> pairs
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
            if any(self.distribution[ALL][task].values()):
                for label in labels:
                    shares = [_share(group[task], label) for group in self.distribution.values()]
                    rows.append([f"{task} {label}", *shares])
        return _aligned(rows)

    def _agreement_table(self) -> str:
        rows = [["sheets", "task", "pairs", "agreement", "kappa"]]
        for found in self.agreement:
            kappa = "undefined" if found.kappa is None else f"{found.kappa:.2f}"
            rows.append([", ".join(found.sheets), found.task, f"{found.pairs:,}", f"{found.observed:.1%}", kappa])
        return _aligned(rows)


def distribution(pairs: Sequence[PairLabels]) -> dict[str, dict[str, dict[str, int]]]:
    """The count of each label, among all pairs and among those of each kind."""
    groups = {ALL: pairs} | {kind: [pair for pair in pairs if _label(pair, KIND) == kind] for kind in KINDS}
    return {name: {task: _counts(group, task) for task in TASKS} for name, group in groups.items()}


def agreements(sheets: Mapping[str, Mapping[str, PairLabels]]) -> list[Agreement]:
    """For every two sheets, each task that they share. A sheet holds labels by pair_id."""
    found = []
    for first, second in combinations(sheets, 2):
        shared = sheets[first].keys() & sheets[second].keys()
        for task in (KIND, *TASKS):
            choices = [(_label(sheets[first][pair], task), _label(sheets[second][pair], task)) for pair in shared]
            if both := [(one, other) for one, other in choices if one and other]:
                found.append(_agreement((first, second), task, both))
    return found


def _agreement(sheets: tuple[str, str], task: str, choices: list[tuple[str, str]]) -> Agreement:
    first, second = (Counter(labels) for labels in zip(*choices, strict=True))
    observed = sum(one == other for one, other in choices) / len(choices)
    by_chance = sum(first[label] * second[label] for label in first) / len(choices) ** 2
    kappa = (observed - by_chance) / (1 - by_chance) if by_chance < 1 else None
    return Agreement(sheets, task, len(choices), observed, kappa)


def _label(pair: PairLabels, task: str) -> str | None:
    if task == KIND:
        return pair["type"] if pair["existence"] == "yes" else pair["existence"]
    return pair[task]


def _counts(pairs: Sequence[PairLabels], task: str) -> dict[str, int]:
    counts = Counter(pair[task] for pair in pairs)
    return {label: counts[label] for label in TASKS[task]}


def _share(counts: dict[str, int], label: str) -> str:
    total = sum(counts.values())
    return f"{counts[label]:,} ({counts[label] / total:.1%})" if total else ""


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
