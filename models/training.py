"""`train`: read the table, hold rows out, fit, measure, refit, and write the run folder."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from models.base import Model
from models.config import PRESETS, Config, read_settings, with_settings
from models.folder import CHECKPOINTS, FORMAT, REPORT, claim
from models.loop import Trainer
from models.registry import model_class
from models.report import write_report
from models.resources import Resources
from models.results import Evaluation
from models.run import Run
from stores.errors import InputError
from stores.tables import Table, TableSource, bind_images, imported_table, read_table
from stores.tables.table import describe_pictures

EXAMPLES = 12  # in the report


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
    device: str | None = None,
    weights: Path | str | None = None,
    progress: bool = True,
) -> Run:
    """Train camn, cqa or possession on `data`, or on the table imported into the store."""
    started = time.perf_counter()
    kind = model_class(model)
    named = {"preset": preset, "variant": variant, "seed": seed, "refit": refit}
    chosen = (read_settings(config_file, kind.configure) if config_file else {}) | dict(settings or {})
    config = configure(kind, chosen | {k: v for k, v in named.items() if v is not None})
    resources = Resources(store, device, weights, progress)
    table = load_table(kind.kind, data, store, images_root, missing_images)
    description = {
        "pool5_run": FORMAT,
        "model": model,
        "settings": dataclasses.asdict(config),
        "data": table.fingerprint(),
        "inputs": _other_inputs(config, table, resources),
    }
    with claim(out, description) as folder:
        trainer = Trainer(config, resources.device, folder / CHECKPOINTS, progress)
        trainer.say(f"{len(table):,} {kind.kind}: {describe_pictures(table.picture_counts())}")
        fitted, learned, test, metrics = _measure(kind, table, resources, trainer)
        if config.refit:
            trainer.begin("refit")
            fitted.fit(table, None, trainer)
            learned = table
        metrics |= {
            "rows": {"all": len(table), "in the saved model": len(learned), **table.picture_counts()},
            "curves": trainer.curves,
            "seconds": round(time.perf_counter() - started, 1),
        }
        write_report(folder / REPORT, description, metrics, test, resources)
        run = Run(folder, fitted, metrics, learned.row_numbers())
        run.save(description)
    return run


def configure(kind: type[Model[Any]], settings: Mapping[str, Any]) -> Config:
    """The preset and variant that `settings` names, with the rest of them applied."""
    rest = dict(settings)
    preset = str(rest.pop("preset", None) or "default").lower()
    variant = str(rest.pop("variant", None) or "").lower()
    if preset not in PRESETS:
        raise InputError(f"There is no preset named {preset!r}. Use {' or '.join(PRESETS)}.")
    config = kind.configure(preset, variant or None)
    if preset == "paper":
        config = dataclasses.replace(config, refit=False)
    if isinstance(encoder := rest.get("encoder"), str | Path) and encoder and Path(encoder, "config.json").exists():
        rest["encoder"] = Path(encoder).absolute()  # the run may be used from another folder
    return with_settings(config, rest)


def load_table(
    kind: str,
    data: TableSource | None,
    store: Path | str = "store",
    images_root: Path | str | None = None,
    missing_images: str = "error",
) -> Table:
    if data is None:
        return imported_table(kind, store)
    return bind_images(read_table(kind, data), store, images_root, missing_images)


def _measure(
    kind: type[Model[Any]], table: Table, resources: Resources, trainer: Trainer
) -> tuple[Model[Any], Table, Evaluation, dict[str, Any]]:
    """Fit and test on each split. Gives the last model, its rows, and the results of all."""
    splits = kind(trainer.config, resources).splits(table)
    validations, tests = [], []
    for number, split in enumerate(splits, 1):
        model, learned = kind(trainer.config, resources), table.take(split.train)
        validation = table.take(split.validation) if len(split.validation) else None
        trainer.begin(f"fold {number}" if len(splits) > 1 else "")
        model.fit(learned, validation, trainer)
        if validation is not None:
            validations.append(model.evaluate(validation))
        if len(split.test):
            tests.append(model.evaluate(table.take(split.test), EXAMPLES))

    def combined(parts: list[Evaluation]) -> Evaluation:
        if not parts:
            return Evaluation({}, notes=["No rows were held out for this."])
        return kind.combine(parts) if len(parts) > 1 else parts[0]

    test = combined(tests)
    metrics: dict[str, Any] = {"test": test.to_json(), "validation": combined(validations).to_json()}
    if len(splits) > 1:
        metrics["folds"] = [fold.to_json() for fold in tests]
    return model, learned, test, metrics


def _other_inputs(config: Config, table: Table, resources: Resources) -> dict[str, Any]:
    """What else must be unchanged for a checkpoint to be resumed."""
    files = (path for name in config.vectors for path in (Path(name), Path(name).parent))
    return {
        "store": resources.store.recipes if table.has_images else None,
        "vectors": [[p.stat().st_size, p.stat().st_mtime_ns] for p in files if p.is_file()],
    }
