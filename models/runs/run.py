"""A finished run: its folder on disk, and evaluation and prediction with its model."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.base import Model
from models.config import recorded_settings, with_settings
from models.pictures.binding import NewPictureBinder
from models.registry import model_class
from models.resources import Resources
from models.runs.calibration import Calibration
from models.runs.checksums import damaged
from models.runs.folder import (
    CONFIG,
    METRICS,
    TAG_VOCABULARY,
    VOCABULARY,
    WEIGHTS,
    checked_path,
    finish,
    read_finished,
    write_json,
)
from models.runs.intervals import with_intervals
from models.runs.predictions import reliability
from models.runs.results import Evaluation
from models.tensors import load_tensors, save_tensors
from pipeline.tags.vocabulary import shipped_name
from stores import manifest
from stores.errors import InputError
from stores.files import atomic_path
from stores.tables import ColumnMapping, Table, TableSource, cells
from stores.tables.training_columns import TrainingColumns

SEEN = "run.seen_rows"  # beside the model's own tensors

log = logging.getLogger("pool5")


@dataclasses.dataclass
class Run:
    """A trained model and its folder. `train`, `update` and `load` return one."""

    folder: Path
    model: Model[Any]
    metrics: dict[str, Any]  # as in metrics.json
    seen: np.ndarray  # `row_hashes` of the rows that the model learned from
    columns: TrainingColumns = dataclasses.field(default_factory=TrainingColumns)
    description: dict[str, Any] = dataclasses.field(default_factory=dict)  # as in config.json

    @property
    def train_due(self) -> list[str]:
        """Why a run that `update` wrote should be trained in full. Empty if it need not be."""
        return self.metrics["updates"][-1]["train_due"] if "updates" in self.metrics else []

    def predict(
        self,
        data: TableSource,
        top: int = 5,
        *,
        exclude: Iterable[str] | None = None,
        images_root: Path | str | None = None,
        missing_images: str = "error",
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
    ) -> list[dict[str, Any]]:
        """Predictions for a table file, a DataFrame or a list of dicts. No user in `exclude` is recommended.

        A row's `image` is a reference to the store, a path, bytes, a PIL image, or a list of these.
        """
        if top < 1:
            raise InputError(f"top is {top}. Ask for 1 or more.")
        table = self.columns.read(self.model.kind, data, columns, encoding)
        with self.bound(table, data, images_root, missing_images) as table:
            return self.model.predict(table, top, _user_names(exclude))

    def update(self, data: TableSource, out: Path | str | None = None, **options: Any) -> "Run":
        """A new run that also knows these labelled rows. This one stays as it is. The options are `models.update`'s."""
        from models.training.update import update  # which imports this module

        resources = self.model.resources
        defaults: dict[str, Any] = {
            "store": resources.store.path,
            "device": resources.device,
            "weights": resources.weights,
            "progress": resources.progress,
        }
        return update(self.folder, data, out=out, **(defaults | options))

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
        with self.bound(table, data, images_root, missing_images) as table:
            evaluation = self.model.evaluate(table)
        evaluation.predictions = self.model.calibration.applied(evaluation.predictions)
        evaluation.reliability = reliability(evaluation.predictions)
        seen = int(np.isin(table.row_hashes(), self.seen).sum())
        if seen:
            evaluation.counts["rows seen in training"] = seen
            evaluation.notes.append(
                f"{seen:,} of these {len(table):,} rows were trained on, so the figures flatter "
                "the model. Evaluate on new rows, or leave out --data for the held-out results."
            )
        return with_intervals(evaluation)

    def save(self, tag_vocabularies: Path) -> None:
        """`tag_vocabularies` is the folder with the vocabulary of the tags that the model reads."""
        vocabulary, tensors = self.model.state()
        write_json(self.folder / VOCABULARY, vocabulary, indent=None)
        save_tensors({**tensors, SEEN: self.seen}, self.folder / WEIGHTS)
        self.description = self.description | {
            "encoders": self.model.resources.encoders.hashes,
            "calibration": self.model.calibration.weights,
        }
        write_json(self.folder / CONFIG, self.description)
        self._copy_tag_vocabulary(tag_vocabularies / TAG_VOCABULARY)
        finish(self.folder, self.metrics)

    def _copy_tag_vocabulary(self, source: Path) -> None:
        """The run needs a copy to tag new pictures, unless the vocabulary ships with pool5."""
        recipe = self.description["recipes"].get(manifest.DEFAULT_TAGS)
        if recipe and not shipped_name(recipe["vocabulary_hash"]) and source.exists():
            with atomic_path(self.folder / TAG_VOCABULARY) as temporary:
                temporary.write_bytes(source.read_bytes())

    @property
    def tag_vocabularies(self) -> Path:
        """The folder with the tag vocabulary: the run's own, or the store's if the run has no copy."""
        if (self.folder / TAG_VOCABULARY).exists():
            return self.folder
        return manifest.vocabulary_path(self.model.resources.store.path, manifest.DEFAULT_TAGS).parent

    @contextmanager
    def bound(self, table: Table, data: TableSource, root: Path | str | None, missing: str) -> Iterator[Table]:
        """Bind the table that was read from `data` to its pictures. New ones can be read until the block ends."""
        resources = self.model.resources
        recipes = self.description["recipes"]
        if not recipes:  # the model reads no pictures
            yield table
            return
        folders = [Path(data).parent, Path()] if isinstance(data, str | os.PathLike) else [Path()]
        binder = NewPictureBinder(
            resources.store.path, root, missing, resources, recipes, self.tag_vocabularies, folders
        )
        table, new = binder.bind_and_embed(table)
        with resources.pictures.including(new):
            yield table


def _user_names(users: Iterable[str] | None) -> frozenset[str]:
    """The names, normalised as those in a table are. A plain string counts as one name."""
    if users is None:
        return frozenset()
    if isinstance(users, str):
        users = [users]
    try:
        return frozenset(filter(None, map(cells.user, users)))
    except ValueError as error:
        raise InputError(f"A user to exclude cannot be read: {error}.") from None


def load(
    folder: Path | str,
    store: Path | str = "store",
    *,
    device: str | torch.device | None = None,
    weights: Path | str | None = None,
    progress: bool = False,
) -> Run:
    """Open a finished run. Pictures that `store` does not hold are embedded as they come, so there need be none."""
    folder = Path(folder)
    description = read_finished(folder, CONFIG)
    model_type = model_class(description["model"])
    settings = recorded_settings(description["settings"])
    config = with_settings(model_type.configure(settings["preset"], None), settings)
    resources = Resources(
        store, device, weights, progress, recipes=description["recipes"], encoder_hashes=description.get("encoders")
    )
    tensors, _ = load_tensors(checked_path(folder, WEIGHTS))
    is_format_1 = description["pool5_run"] == 1
    if is_format_1 and not all(tensor.isfinite().all() for tensor in tensors.values()):  # it has no checksums
        raise damaged(folder / WEIGHTS, "some of its weights are not numbers")
    seen = tensors.pop(SEEN).numpy()
    model = model_type(config, resources)
    model.restore(read_finished(folder, VOCABULARY), tensors)
    model.calibration = Calibration(description.get("calibration", {}))
    model.is_format_1 = is_format_1
    if is_format_1 and progress:
        log.warning(f"The scores of {folder} are not calibrated, and may overstate. Train it again for probabilities.")
    columns = TrainingColumns(**description.get("columns", {}))
    return Run(folder, model, read_finished(folder, METRICS), seen, columns, description)
