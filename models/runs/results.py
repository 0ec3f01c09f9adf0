"""A model's results on a table. metrics.json, the terminal's table and the report are all made from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from models.metrics import Ratios, values_of
from models.runs.predictions import Predictions

MODEL = "model"  # beside the baselines' names
UNSAVED = ("examples", "ratios", "predictions", "raw")
LEAST_ROWS = 20  # with fewer, a bootstrap interval is too rough for a verdict
DROPPED_NAMED = 10  # in the terminal; the report and the JSON have all

BEATS = "beats"
LOSES = "loses to"
TIES = "cannot be told apart from"
UNKNOWN = "has too few rows to be compared with"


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
    """A model's results on some rows, beside its baselines'."""

    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    spread: dict[str, float] = field(default_factory=dict)  # standard deviation over folds
    headlines: dict[str, str] = field(default_factory=dict)  # the leading metrics, each with the count that it is over
    intervals: dict[str, list[float]] = field(default_factory=dict)  # by metric, the ends of its 95% interval
    differences: dict[str, dict[str, Any]] = field(default_factory=dict)  # by metric, from the best baseline
    reliability: dict[str, dict[str, Any]] = field(default_factory=dict)  # by task, stated probabilities and true rates
    categories: dict[str, dict[str, float]] = field(default_factory=dict)  # the results of each
    dropped: dict[str, int] = field(default_factory=dict)  # categories too rare to learn, and their training questions
    ratios: list[dict[str, Ratios]] = field(default_factory=list)  # for each fold, of MODEL and of each baseline
    predictions: list[Predictions] = field(default_factory=list)
    raw: Any = None  # whatever the model needs to pool folds

    @classmethod
    def of(cls, ratios: dict[str, Ratios]) -> Self:
        """From the metrics of MODEL and of each baseline, all over the same rows."""
        scores = {name: values_of(own) for name, own in ratios.items()}
        return cls(scores.pop(MODEL), scores, ratios=[ratios])

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**{name: value for name, value in saved.items() if name != "verdict"})

    def to_json(self) -> dict[str, Any]:
        saved = {name: value for name, value in vars(self).items() if name not in UNSAVED}
        return {"verdict": self.verdict} | saved

    @property
    def verdict(self) -> str:
        """One sentence on whether the model beats its baselines, by the intervals of the differences."""
        clauses: list[str] = []
        for outcome in (BEATS, LOSES, TIES, UNKNOWN):
            metrics = [metric for metric in self._judged if self._outcome(metric) == outcome]
            if metrics:
                baseline = "it" if clauses else "its best baseline"
                clauses.append(f"{outcome} {baseline} on {_listed(metrics)}")
        if not clauses:
            return ""
        *others, last = clauses
        return f"The model {'; '.join(others)}; and {last}." if others else f"The model {last}."

    def headline_rows(self) -> list[list[str]]:
        """The header, then a row for each headline metric. Empty if there are none."""
        rows = []
        for metric in self._judged:
            found = self.differences[metric]
            own = f"{self.metrics[metric]:.3f} {bracketed(self.intervals[metric])}"
            baseline = f"{self.baselines[found['baseline']][metric]:.3f} {found['baseline']}"
            difference = f"{found['difference']:+.3f} {bracketed(found['interval'], '+')}"
            rows.append([metric, own, baseline, difference, f"{self.counts[self.headlines[metric]]:,}"])
        return [["metric", "model [95% interval]", "best baseline", "difference", "rows"], *rows] if rows else []

    def rows(self) -> list[list[str]]:
        """The header, then a row for each metric with the model beside its baselines."""
        rows = [["metric", "model", *self.baselines]]
        for name, value in self.metrics.items():
            spread = f" ± {self.spread[name]:.3f}" if name in self.spread else ""
            others = [_figure(baseline.get(name)) for baseline in self.baselines.values()]
            rows.append([name, f"{value:.3f}{spread}", *others])
        return rows

    def category_rows(self) -> list[list[str]]:
        """The header, then a row for each category. Empty if there are none."""
        rows = []
        for name, results in self.categories.items():
            counts = [f"{results[count]:,}" for count in ("true", "assigned")]
            figures = [_figure(results.get(metric)) for metric in ("precision", "recall", "f1")]
            rows.append([name, *counts, *figures])
        return [["category", "true", "assigned", "precision", "recall", "f1"], *rows] if rows else []

    def summary(self) -> str:
        """The verdict and the headline metrics, or without any all the metrics; then the counts and notes."""
        table = self.headline_rows() or (self.rows() if self.metrics else [])
        counts = "; ".join(f"{name}: {count:,}" for name, count in self.counts.items())
        lines = [self.verdict, _aligned(table), self._stated_and_true(), counts, self._dropped_names(), *self.notes]
        return "\n".join(filter(None, lines))

    def __str__(self) -> str:
        tables = [self.rows() if self._judged else [], self.category_rows()]
        return "\n\n".join(filter(None, [self.summary(), *map(_aligned, tables)]))

    @property
    def _judged(self) -> list[str]:
        """The headline metrics that have a baseline to be compared with."""
        return [metric for metric in self.headlines if metric in self.differences]

    def _outcome(self, metric: str) -> str:
        if self.counts[self.headlines[metric]] < LEAST_ROWS:
            return UNKNOWN
        low, high = (round(end, 3) for end in self.differences[metric]["interval"])  # as they are shown
        if low > 0:
            return BEATS
        return LOSES if high < 0 else TIES

    def _stated_and_true(self) -> str:
        parts = []
        for task, series in self.reliability.items():
            name, found = next(iter(series.items()))
            parts.append(f"{task} ({name}) {found['stated']:.2f} against {found['true']:.2f}")
        return f"Mean stated probability against the true rate: {'; '.join(parts)}." if parts else ""

    def _dropped_names(self) -> str:
        names = list(self.dropped)[:DROPPED_NAMED]
        if more := len(self.dropped) - len(names):
            names.append(f"{more:,} more, which the report and --json list")
        return f"Categories dropped as too rare to learn: {_listed(names)}." if names else ""


def bracketed(interval: Sequence[float], sign: str = "") -> str:
    return f"[{interval[0]:{sign}.3f}, {interval[1]:{sign}.3f}]"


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
        headlines={metric: count for fold in folds for metric, count in fold.headlines.items()},
        ratios=[ratios for fold in folds for ratios in fold.ratios],
    )


def _fold_notes(folds: Sequence[Evaluation]) -> list[str]:
    """Each note once, with its folds unless it holds for all."""
    folds_by_note = _collect([dict.fromkeys(fold.notes, str(number)) for number, fold in enumerate(folds, 1)])
    return [
        note if len(numbers) == len(folds) else f"Fold {', '.join(numbers)}: {note}"
        for note, numbers in folds_by_note.items()
    ]


def _collect(mappings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each key, with its values in all the mappings that have it."""
    collected: dict[str, list[Any]] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            collected.setdefault(name, []).append(value)
    return collected


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _listed(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
