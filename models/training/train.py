"""`train`: read the table, hold rows out, fit, measure, refit, and write the run folder."""

import dataclasses
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from models.base import Model
from models.config import PRESETS, Config, read_settings, with_settings
from models.registry import model_class
from models.resources import Resources
from models.runs.folder import CHECKPOINTS, FORMAT, PREDICTIONS, REPORT, claim
from models.runs.predictions import write_predictions
from models.runs.report import write_report
from models.runs.rows import keep_rows
from models.runs.run import Run
from models.training.checkpoint import Checkpoints
from models.training.measure import measure
from models.training.phases import Phases
from models.training.splits import describe_split, split_record
from stores.errors import InputError
from stores.tables import ColumnMapping, Table, TableSource, bind_images, imported_table, read_table
from stores.tables.table import describe_pictures
from stores.tables.training_columns import TrainingColumns, column_record


def train(
    model: str,
    data: TableSource | None = None,
    store: Path | str = "store",
    out: Path | str | None = None,
    *,
    preset: str | None = None,
    variant: str | None = None,
    seed: int | None = None,
    refit: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    config_file: Path | str | None = None,
    images_root: Path | str | None = None,
    missing_images: str = "error",
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
    device: str | None = None,
    weights: Path | str | None = None,
    progress: bool = True,
) -> Run:
    """Train camn, cqa or possession on `data`, or on the table imported into the store."""
    started = time.perf_counter()
    model_type = model_class(model)
    named = {"preset": preset, "variant": variant, "seed": seed, "refit": refit}
    config = configure(model_type, merge_settings(model_type, config_file, settings, named))
    resources = Resources(store, device, weights, progress)
    table = load_table(model_type.kind, data, store, images_root, missing_images, columns, encoding)
    return train_on(model, config, table, resources, out, started)


def train_on(
    model: str,
    config: Config,
    table: Table,
    resources: Resources,
    out: Path | str | None,
    started: float,
    more_metrics: Mapping[str, Any] | None = None,
) -> Run:
    """`train`, for a table that is already bound. `started` is the `perf_counter` at which the command began."""
    description = describe_run(model, config, table, resources)
    with claim(out, description) as folder, resources.pictures.training_on(table), resources.encoders.caching():
        splits = model_class(model)(config, resources).splits(table)
        if resources.progress:
            print(f"{len(table):,} {table.kind}: {describe_pictures(table.picture_counts())}", file=sys.stderr)
            print(describe_split(split_record(table, splits)), file=sys.stderr)
        phases = Phases(config, resources, Checkpoints(folder / CHECKPOINTS, resources.encoders.hashes))
        measured = measure(model_class(model), table, splits, phases)
        fitted = measured.model
        if config.refit:
            measured_sets = fitted.feature_sets()
            phases.fit("refit", fitted, table, None)
            measured.test.notes += _notes_on_refit(measured_sets, fitted.feature_sets())
        seen = fitted.learned_rows(table if config.refit else measured.train)

        metrics = measured.metrics | {
            "test": measured.test.to_json(),
            "rows": {"all": len(table), "in the saved model": len(seen), **table.picture_counts()},
            "curves": phases.curves(),
            "seconds": round(time.perf_counter() - started, 1),
            **(more_metrics or {}),
        }
        if any(measured.test_predictions):
            write_predictions(folder / PREDICTIONS, measured.test_predictions)
        if not fitted.can_update:
            keep_rows(folder, table)
        write_report(folder / REPORT, description, metrics, measured.test, resources.store)
        description |= {"recipes": resources.pictures.recipes_of(fitted.feature_sets())}
        run = Run(folder, fitted, metrics, seen, TrainingColumns(**description["columns"]), description)
        run.save(run.tag_vocabularies)
    return run


def _notes_on_refit(measured_sets: list[str], saved_sets: list[str]) -> list[str]:
    """The held-out rows may bring a table's first pictures, which only the refit then learns from."""
    added = [name for name in saved_sets if name not in measured_sets]
    if not added:
        return []
    return [
        f"The saved model also reads {', '.join(added)}. These results and its calibration are from a model that did "
        "not, because the training part has too few pictures. Set split to random to measure them."
    ]


def merge_settings(
    model_type: type[Model[Any]],
    config_file: Path | str | None,
    settings: Mapping[str, Any] | None,
    named: Mapping[str, Any],
) -> dict[str, Any]:
    """The file's settings, overridden by `settings`, and those by the options in `named` that were given."""
    from_file = read_settings(config_file, model_type.configure) if config_file else {}
    from_options = {name: value for name, value in named.items() if value is not None}
    return from_file | dict(settings or {}) | from_options


def describe_run(model: str, config: Config, table: Table, resources: Resources) -> dict[str, Any]:
    """What a run is made from, as far as that is known before training. It becomes config.json."""
    return {
        "pool5_run": FORMAT,
        "model": model,
        "settings": dataclasses.asdict(config),
        "data": table.fingerprint(),
        "columns": column_record(table),
        "inputs": {
            "store": resources.store.opened.recipes if table.has_images else None,
            "vectors": [[path.stat().st_size, path.stat().st_mtime_ns] for path in config.input_files()],
        },
    }


def configure(model_type: type[Model[Any]], settings: Mapping[str, Any]) -> Config:
    """The preset and variant that `settings` names, with the rest of them applied."""
    rest = dict(settings)
    preset = str(rest.pop("preset", None) or "default").lower()
    variant = str(rest.pop("variant", None) or "").lower()
    if preset not in PRESETS:
        raise InputError(f"There is no preset named {preset!r}. Use {' or '.join(PRESETS)}.")
    config = model_type.configure(preset, variant or None)
    if preset == "paper":
        config = dataclasses.replace(config, refit=False)
    encoder = rest.get("encoder")
    if isinstance(encoder, str | Path) and encoder and Path(encoder, "config.json").exists():
        rest["encoder"] = Path(encoder).absolute()  # the run may be used from another folder
    return with_settings(config, rest)


def load_table(
    kind: str,
    data: TableSource | None,
    store: Path | str = "store",
    images_root: Path | str | None = None,
    missing_images: str = "error",
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> Table:
    """The table in `data`, or without it the one imported into the store, bound to its pictures."""
    if data is None:
        if images_root or missing_images != "error":
            raise InputError(
                "--images-root and --missing-images apply to --data: an imported table is already bound to its "
                "pictures. Leave them out, or give them to `pool5 import`."
            )
        if columns or encoding:
            raise InputError("--column and --encoding apply to --data. Leave them out, or give them to `pool5 import`.")
        return imported_table(kind, store)
    table = read_table(kind, data, columns=columns, encoding=encoding)
    return bind_images(table, store, images_root, missing_images)
