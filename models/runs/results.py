"""What a model reports about a table: the material of metrics.json, the terminal and the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Example:
    """One prediction for the report."""

    id: str
    words: list[str]
    predicted: list[str]
    truth: list[str]
    word_weights: Sequence[float] | None = None
    image_hash: str | None = None
    region_weights: Sequence[float] | None = None  # row by row over a square grid
    caption: str = ""
    text: str = ""  # as it was written, where `words` is only what the model read


@dataclass
class Evaluation:
    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    spread: dict[str, float] = field(default_factory=dict)  # standard deviation over folds
    raw: Any = None  # whatever the model needs to pool folds; never saved

    def to_json(self) -> dict[str, Any]:
        return {
            "metrics": _floats(self.metrics),
            "baselines": {name: _floats(scores) for name, scores in self.baselines.items()},
            "spread": _floats(self.spread),
            "counts": {name: int(count) for name, count in self.counts.items()},
            "notes": self.notes,
        }

    def rows(self) -> list[list[str]]:
        """The header, then a row for each metric with the model beside its baselines."""
        rows = [["metric", "model", *self.baselines]]
        for name, value in self.metrics.items():
            spread = f" ± {self.spread[name]:.3f}" if name in self.spread else ""
            others = [f"{b[name]:.3f}" if name in b else "" for b in self.baselines.values()]
            rows.append([name, f"{value:.3f}{spread}", *others])
        return rows

    def __str__(self) -> str:
        rows = self.rows() if self.metrics else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        counts = "; ".join(f"{name}: {count:,}" for name, count in self.counts.items())
        return "\n".join(filter(None, [*lines, counts, *self.notes]))


def mean_over_folds(folds: Sequence[Evaluation]) -> Evaluation:
    scores = _collect([fold.metrics for fold in folds])
    baselines = _collect([fold.baselines for fold in folds])
    return Evaluation(
        metrics={name: float(np.mean(values)) for name, values in scores.items()},
        spread={name: float(np.std(values)) for name, values in scores.items()},
        baselines={
            baseline: {name: float(np.mean(values)) for name, values in _collect(parts).items()}
            for baseline, parts in baselines.items()
        },
        counts={name: sum(n) for name, n in _collect([fold.counts for fold in folds]).items()},
        notes=_fold_notes(folds),
        examples=folds[-1].examples,
    )


def _fold_notes(folds: Sequence[Evaluation]) -> list[str]:
    """Each note once, with its folds unless it holds for all."""
    found = _collect([dict.fromkeys(fold.notes, str(number)) for number, fold in enumerate(folds, 1)])
    return [note if len(at) == len(folds) else f"Fold {', '.join(at)}: {note}" for note, at in found.items()]


def _collect(mappings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    collected: dict[str, list[Any]] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            collected.setdefault(name, []).append(value)
    return collected


def _floats(scores: dict[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in scores.items()}
