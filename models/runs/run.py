"""A finished run: its folder on disk, and evaluation and prediction with its model."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from models.base import Model
from models.config import recorded_settings, with_settings
from models.registry import model_class
from models.resources import Resources
from models.runs.calibration import Calibration
from models.runs.checksums import damaged
from models.runs.folder import CONFIG, METRICS, VOCABULARY, WEIGHTS, checked_path, finish, read_finished, write_json
from models.runs.intervals import with_intervals
from models.runs.predictions import reliability
from models.runs.results import Evaluation
from models.training.checkpoint import load_tensors, save_tensors
from stores.errors import InputError
from stores.tables import ColumnMapping, Table, TableSource, bind_images
from stores.tables.remembered import TrainingColumns

SEEN = "run.seen_rows"  # beside the model's own tensors

log = logging.getLogger("pool5")


@dataclasses.dataclass
class Run:
    """What `train` and `load` return."""

    folder: Path
    model: Model[Any]
    metrics: dict[str, Any]  # as in metrics.json
    seen: np.ndarray  # `row_numbers` of the rows that the model learned from
    columns: TrainingColumns = dataclasses.field(default_factory=TrainingColumns)

    def predict(
        self,
        data: TableSource,
        top: int = 5,
        *,
        images_root: Path | str | None = None,
        missing_images: str = "error",
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
    ) -> list[dict[str, Any]]:
        """Predictions for a table file, a DataFrame or a list of dicts."""
        if top < 1:
            raise InputError(f"top is {top}. Ask for 1 or more.")
        table = self.columns.read(self.model.kind, data, columns, encoding)
        return self.model.predict(self._bind(table, images_root, missing_images), top)

    def evaluate(
        self,
        data: TableSource,
        *,
        images_root: Path | str | None = None,
        missing_images: str = "error",
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
    ) -> Evaluation:
        """Metrics on labelled rows, beside the baselines."""
        table = self.columns.read(self.model.kind, data, columns, encoding, labelled=True)
        table = self._bind(table, images_root, missing_images)
        evaluation = self.model.evaluate(table)
        evaluation.predictions = self.model.calibration.applied(evaluation.predictions)
        evaluation.reliability = reliability(evaluation.predictions)
        if seen := int(np.isin(table.row_numbers(), self.seen).sum()):
            evaluation.counts["rows seen in training"] = seen
            evaluation.notes.append(
                f"{seen:,} of these {len(table):,} rows were trained on, so the figures flatter "
                "the model. Evaluate on new rows, or leave out --data for the held-out results."
            )
        return with_intervals(evaluation)

    def save(self, description: dict[str, Any]) -> None:
        vocabulary, tensors = self.model.state()
        write_json(self.folder / VOCABULARY, vocabulary, indent=None)
        save_tensors({**tensors, SEEN: self.seen}, self.folder / WEIGHTS)
        resources = self.model.resources
        used = {"recipes": resources.recipes, "encoders": resources.encoders}
        write_json(self.folder / CONFIG, description | used | {"calibration": self.model.calibration.weights})
        finish(self.folder, self.metrics)

    def _bind(self, table: Table, root: Path | str | None, missing: str) -> Table:
        resources = self.model.resources
        if not resources.recipes:  # the model reads no pictures, so it needs no store
            return table
        return bind_images(table, resources.store_path, root, missing)


def load(
    folder: Path | str,
    store: Path | str = "store",
    *,
    device: str | None = None,
    weights: Path | str | None = None,
    progress: bool = False,
) -> Run:
    """Open a finished run. `store` holds the pictures of the rows that it will be given."""
    folder = Path(folder)
    description = read_finished(folder, CONFIG)
    kind, settings = model_class(description["model"]), recorded_settings(description["settings"])
    config = with_settings(kind.configure(settings["preset"], None), settings)
    resources = Resources(store, device, weights, progress)
    resources.recipes, resources.encoders = description["recipes"], description.get("encoders", {})
    tensors, _ = load_tensors(checked_path(folder, WEIGHTS))
    is_format_1 = description["pool5_run"] == 1
    if is_format_1 and not all(tensor.isfinite().all() for tensor in tensors.values()):  # it has no checksums
        raise damaged(folder / WEIGHTS, "some of its weights are not numbers")
    seen = tensors.pop(SEEN).numpy()
    model = kind(config, resources)
    model.restore(read_finished(folder, VOCABULARY), tensors)
    model.calibration = Calibration(description.get("calibration", {}))
    model.is_format_1 = is_format_1
    if is_format_1 and progress:
        log.warning(f"The scores of {folder} are not calibrated, and may overstate. Train it again for probabilities.")
    return Run(folder, model, read_finished(folder, METRICS), seen, TrainingColumns(**description.get("columns", {})))
