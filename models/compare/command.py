"""Training the runs of a comparison, or reusing those that an earlier call finished."""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from models.compare.rows import MAX_RUNS, changes_by_row, common_split, settings_by_row
from models.compare.table import Comparison, baseline_rows, summary_row
from models.config import Config
from models.registry import model_class
from models.resources import Resources
from models.runs.folder import CONFIG, METRICS, differences, held_out, read_finished
from models.runs.results import Evaluation
from models.training.train import configure, describe_run, load_table, merge_settings, train
from stores import hub
from stores.errors import InputError
from stores.tables import ColumnMapping, Table, TableSource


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
    model_type = model_class(model)
    shared = merge_settings(model_type, config_file, settings, {"refit": False, "preset": preset})
    changes = changes_by_row(variants, sweeps)
    if not 1 <= seeds <= MAX_RUNS / len(changes):
        raise InputError(f"{len(changes):,} rows over {seeds:,} seeds is not 1 to {MAX_RUNS:,} runs. Change --seeds.")
    # All are checked before any is trained, so that a misspelling costs no time.
    row_settings = settings_by_row(model_type, shared, changes)
    configs = {name: configure(model_type, values) for name, values in row_settings.items()}
    split = common_split(list(configs.values()))
    table = load_table(model_type.kind, data, store, images_root, missing_images, columns, encoding)

    def test_results(root: Path, name: str, seed: int) -> Evaluation:
        values = split | row_settings[name] | {"seed": seed}
        folder = root / _folder_name(name) / f"seed-{seed}"
        if (folder / METRICS).exists():
            _require_same(folder, model, configure(model_type, values), table, Resources(store, device, weights))
        else:
            if progress:
                print(f"training {name}, seed {seed}", file=sys.stderr)
            train(model, table, store, folder, settings=values, device=device, weights=weights, progress=False)
        return _read_results(folder, name, metrics)

    rows = []
    baselines = {}
    shown: list[str] = []
    with nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="pool5-compare-") as root:
        for name, config in configs.items():
            row_seeds = list(range(config.seed, config.seed + seeds))
            tests = [test_results(Path(root), name, seed) for seed in row_seeds]
            rows.append(summary_row(name, changes[name], row_seeds, tests))
            baselines[name] = tests[0].baselines
            shown += metrics or _headline_metrics(tests[0])
    return Comparison(rows + baseline_rows(baselines), list(dict.fromkeys(shown)))


def _headline_metrics(test: Evaluation) -> list[str]:
    return [metric for metric in test.headlines if metric in test.metrics] or list(test.metrics)


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w=.+-]+", "_", name)


def _require_same(folder: Path, model: str, config: Config, table: Table, resources: Resources) -> None:
    found = read_finished(folder, CONFIG)
    changed = differences(found, describe_run(model, config, table, resources))
    hashes = found.get("encoders", {})
    sentence_encoders = hashes.keys() - {hub.SIGLIP}  # SigLIP's recipe is among the run's inputs
    if any(resources.encoders.open(name).digest != hashes[name] for name in sentence_encoders):
        changed.append("encoder")
    if changed:
        raise InputError(f"{folder} holds a run that differs in {', '.join(changed)}. Give another --out.")


def _read_results(folder: Path, name: str, wanted: Sequence[str]) -> Evaluation:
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
