"""`compare`: train variants or settings of one model over several seeds, and tabulate their test results."""

import math
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from models.base import Model
from models.config import Config
from models.registry import model_class
from models.resources import Resources
from models.runs.folder import CONFIG, METRICS, differences, held_out, read_finished
from models.runs.results import Evaluation, bracketed
from models.training.train import configure, describe_run, load_table, merge_settings, train
from stores.errors import InputError
from stores.tables import ColumnMapping, Table, TableSource

DEFAULT = "default"  # as a variant: the default preset
MAX_RUNS = 10_000
Z = 1.96  # standard errors to either end of a 95% interval


@dataclass
class Comparison:
    """Each row has `name`, `settings` and `seeds`, and the rest by metric.

    Those are its `mean`, the `values` of its runs and their `spread`, the mean's `interval`, and its `difference` from
    the best baseline. `metrics` are the table's columns.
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
        cells = [[title, *self.metrics], *([row["name"], *(cell(row, name) for name in self.metrics)] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def compare(
    model: str,
    *,
    variants: Sequence[str] = (),
    sweeps: Sequence[str] = (),
    seeds: int = 3,
    metrics: Sequence[str] = (),
    out: Path | str | None = None,
    data: TableSource | None = None,
    store: Path | str = "store",
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    config_file: Path | str | None = None,
    images_root: Path | str | None = None,
    missing_images: str = "error",
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
    device: str | None = None,
    weights: Path | str | None = None,
    progress: bool = True,
) -> Comparison:
    """Train every variant with every combination of the sweeps (`key=a,b`), all on the same split.

    `metrics` chooses the columns; without it they are the model's headline metrics, and `rows` has all.
    With `out` the runs are kept there, and the same call later continues where this one stopped.
    """
    kind = model_class(model)
    shared = merge_settings(kind, config_file, settings, {"refit": False, "preset": preset})
    entries = _entries(variants, sweeps)
    if not 1 <= seeds <= MAX_RUNS / len(entries):
        raise InputError(f"{len(entries):,} rows over {seeds:,} seeds is not 1 to {MAX_RUNS:,} runs. Change --seeds.")
    # All are checked before any is trained, so that a misspelling costs no time.
    chosen = _settings_by_row(kind, shared, entries)
    configs = {name: configure(kind, values) for name, values in chosen.items()}
    split = _one_split(list(configs.values()))
    table = load_table(kind.kind, data, store, images_root, missing_images, columns, encoding)

    rows, baselines = [], {}
    shown: list[str] = []
    with nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="pool5-compare-") as root:
        for name, changes in entries.items():
            first, tests = configs[name].seed, []
            for seed in range(first, first + seeds):
                values = split | chosen[name] | {"seed": seed}
                folder = Path(root, _folder_name(name), f"seed-{seed}")
                if (folder / METRICS).exists():
                    _require_same(folder, model, configure(kind, values), table, Resources(store, device, weights))
                else:
                    if progress:
                        print(f"training {name}, seed {seed}", file=sys.stderr)
                    train(model, table, store, folder, settings=values, device=device, weights=weights, progress=False)
                tests.append(_test_results(folder, name, metrics))
            rows.append(_row(name, changes, [*range(first, first + seeds)], tests))
            baselines[name] = tests[0].baselines
            shown += (
                metrics or [metric for metric in tests[0].headlines if metric in tests[0].metrics] or tests[0].metrics
            )
    return Comparison(rows + _baseline_rows(baselines), list(dict.fromkeys(shown)))


def _entries(variants: Sequence[str], sweeps: Sequence[str]) -> dict[str, dict[str, str]]:
    """The settings of each row, by its name."""
    names = [name.strip() for value in variants for name in value.split(",") if name.strip()]
    axes = [[(name, {"preset": DEFAULT, "variant": ""} if name == DEFAULT else {"variant": name}) for name in names]]
    swept = set()
    for sweep in sweeps:
        key, _, listed = (part.strip() for part in sweep.partition("="))
        values = [value.strip() for value in listed.split(",")]
        if not key or not all(values):
            raise InputError(f"The sweep {sweep!r} is not a setting and its values. Write it like dropout=0,0.2,0.5.")
        if key == "seed" or key in swept:
            raise InputError(
                f"{key} would vary twice. List all of a setting's values in one sweep; use --seeds for seeds."
            )
        swept.add(key)
        axes.append([(f"{key}={value}", {key: value}) for value in values])
    entries = {}
    for choices in product(*filter(None, axes)):
        name = " ".join(label for label, _ in choices) or "model"
        entries[name] = {key: value for _, changes in choices for key, value in changes.items()}
        if len(entries) > MAX_RUNS:
            raise InputError(f"The sweeps make over {MAX_RUNS:,} combinations. Sweep fewer values at a time.")
    return entries


def _settings_by_row(
    kind: type[Model[Any]], shared: dict[str, Any], entries: dict[str, dict[str, str]]
) -> dict[str, dict[str, Any]]:
    """A shared setting that only some of the rows' models take, such as word vectors, goes to those rows."""
    chosen = {name: shared | changes for name, changes in entries.items()}
    models = {name: {key: row.get(key) for key in ("preset", "variant")} for name, row in chosen.items()}
    for key, value in shared.items():
        refusing = [
            name for name in entries if key not in entries[name] and _refuses(kind, {key: value} | models[name])
        ]
        if key not in ("preset", "variant") and len(refusing) < sum(key not in row for row in entries.values()):
            for name in refusing:
                del chosen[name][key]
    return chosen


def _refuses(kind: type[Model[Any]], settings: dict[str, Any]) -> bool:
    try:
        configure(kind, settings)
    except InputError:
        return True
    return False


def _one_split(configs: list[Config]) -> dict[str, Any]:
    """Presets hold out different rows. Where they are mixed, all take the paper's random split."""
    paper = [config for config in configs if config.preset == "paper"]
    if len(paper) in (0, len(configs)):
        return {}
    return {"split": "random", "validation_share": paper[0].validation_share, "test_share": paper[0].test_share}


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w=.+-]+", "_", name)


def _require_same(folder: Path, model: str, config: Config, table: Table, resources: Resources) -> None:
    found = read_finished(folder, CONFIG)
    changed = differences(found, describe_run(model, config, table, resources))
    if any(resources.encoders.open(name).digest != digest for name, digest in found.get("encoders", {}).items()):
        changed.append("encoder")
    if changed:
        raise InputError(f"{folder} holds a run that differs in {', '.join(changed)}. Give another --out.")


def _test_results(folder: Path, name: str, wanted: Sequence[str]) -> Evaluation:
    """A run's results on its test part, cut down to the wanted metrics if any are named."""
    test = held_out(folder)
    if not test.metrics:
        raise InputError(f"{name} has no test results to compare. {' '.join(test.notes)}")
    if unknown := [metric for metric in wanted if metric not in test.metrics]:
        raise InputError(f"{name} has no metric named {unknown[0]!r}. Choose from {', '.join(test.metrics)}.")

    def chosen(scores: dict[str, float]) -> dict[str, float]:
        return {metric: scores[metric] for metric in wanted or scores if metric in scores}

    test.metrics = chosen(test.metrics)
    test.baselines = {baseline: chosen(scores) for baseline, scores in test.baselines.items()}
    return test


def _row(name: str, settings: dict[str, str], seeds: list[int], runs: list[Evaluation]) -> dict[str, Any]:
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
            found = [run.differences[metric] for run in runs]
            gains = [one["difference"] for one in found]
            row["difference"][metric] = {
                "baseline": found[0]["baseline"],
                "difference": statistics.fmean(gains),
                "interval": _interval_of_mean(gains, [one["interval"] for one in found]),
            }
    return row


def _interval_of_mean(values: list[float], intervals: list[list[float]]) -> list[float]:
    """The runs share their test rows, so that uncertainty does not shrink with more seeds. The seeds' own does."""
    mean = statistics.fmean(values)
    low, high = map(statistics.fmean, zip(*intervals, strict=True))
    between_seeds = Z * statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    return [mean - math.hypot(mean - low, between_seeds), mean + math.hypot(high - mean, between_seeds)]


def _baseline_rows(by_entry: dict[str, dict[str, dict[str, float]]]) -> list[dict[str, Any]]:
    """Each baseline once, or again under a row's name where that row was scored on other questions or labels."""
    rows: list[dict[str, Any]] = []
    seen: dict[str, list[dict[str, float]]] = {}
    for entry, baselines in by_entry.items():
        for name, scores in baselines.items():
            if scores not in (earlier := seen.setdefault(name, [])):
                rows.append(
                    _row(f"{name} (baseline{f' from {entry}' if earlier else ''})", {}, [], [Evaluation(scores)])
                )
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
