"""The table that `compare` gives: each row's metrics over its seeds, beside the baselines."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from models.runs.results import Evaluation, bracketed

Z = 1.96  # standard errors to either end of a 95% interval


@dataclass
class Comparison:
    """The results of `compare`. `metrics` are the columns of the printed table.

    Each row has `name`, `settings` and `seeds`. It also has these, each by metric: the `values` of its runs, their
    `mean` and `spread`, the mean's `interval`, and the mean's `difference` from the best baseline.
    """

    rows: list[dict[str, Any]]
    metrics: list[str]

    def __str__(self) -> str:
        """A Markdown table of the means with their intervals, and one of the differences from the best baseline."""
        compared = [row for row in self.rows if row["difference"]]
        tables = [self._table("mean [95% interval]", self.rows, _mean_cell)]
        if compared:
            tables.append(self._table("minus the best baseline", compared, _difference_cell))
        return "\n\n".join(tables)

    def _table(self, title: str, rows: list[dict[str, Any]], cell: Callable[[dict[str, Any], str], str]) -> str:
        cells = [[title, *self.metrics]]
        for row in rows:
            cells.append([row["name"], *(cell(row, metric) for metric in self.metrics)])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def summary_row(name: str, settings: dict[str, str], seeds: list[int], runs: list[Evaluation]) -> dict[str, Any]:
    """One row of a Comparison, from the test results of its runs."""
    row: dict[str, Any] = {"name": name, "settings": settings, "seeds": seeds}
    row |= {key: {} for key in ("mean", "spread", "values", "interval", "difference")}
    for metric in runs[0].metrics:
        values = [run.metrics[metric] for run in runs if metric in run.metrics]
        row["values"][metric] = values
        row["mean"][metric] = statistics.fmean(values)
        if len(values) > 1:
            row["spread"][metric] = statistics.stdev(values)
        if all(metric in run.intervals for run in runs):  # a baseline has none
            low, high = _interval_of_mean(values, [run.intervals[metric] for run in runs])
            row["interval"][metric] = [max(low, 0.0), min(high, 1.0)]
        if all(metric in run.differences for run in runs):
            differences = [run.differences[metric] for run in runs]
            gains = [difference["difference"] for difference in differences]
            row["difference"][metric] = {
                "baseline": differences[0]["baseline"],
                "difference": statistics.fmean(gains),
                "interval": _interval_of_mean(gains, [difference["interval"] for difference in differences]),
            }
    return row


def _interval_of_mean(values: list[float], intervals: list[list[float]]) -> list[float]:
    """More seeds shrink the part of the interval that is due to the seed, but not the part due to the test rows."""
    mean = statistics.fmean(values)
    low, high = map(statistics.fmean, zip(*intervals, strict=True))
    between_seeds = Z * statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    return [mean - math.hypot(mean - low, between_seeds), mean + math.hypot(high - mean, between_seeds)]


def baseline_rows(by_row: dict[str, dict[str, dict[str, float]]]) -> list[dict[str, Any]]:
    """A row for each baseline. It gets another if some row scored it on other questions or labels."""
    rows = []
    shown: dict[str, list[dict[str, float]]] = {}  # by baseline
    for row_name, baselines in by_row.items():
        for baseline, scores in baselines.items():
            earlier = shown.setdefault(baseline, [])
            if scores in earlier:
                continue
            name = f"{baseline} (baseline from {row_name})" if earlier else f"{baseline} (baseline)"
            rows.append(summary_row(name, {}, [], [Evaluation(scores)]))
            earlier.append(scores)
    return rows


def _mean_cell(row: dict[str, Any], metric: str) -> str:
    if metric not in row["mean"]:
        return ""
    interval = f" {bracketed(row['interval'][metric])}" if metric in row["interval"] else ""
    return f"{row['mean'][metric]:.3f}{interval}"


def _difference_cell(row: dict[str, Any], metric: str) -> str:
    found = row["difference"].get(metric)
    return f"{found['difference']:+.3f} {bracketed(found['interval'], '+')}" if found else ""
