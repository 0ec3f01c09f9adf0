"""Measuring a model: fit it on each split's training part, and evaluate it on the rows held out."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from models.base import Model
from models.runs.intervals import with_intervals
from models.runs.predictions import Predictions, reliability
from models.runs.results import Evaluation
from models.training.calibrate import HeldOutPredictions
from models.training.phases import Phases
from models.training.splits import Split, describe_split, split_record
from stores.tables import Table

EXAMPLES = 12  # in the report


@dataclass
class Measurement:
    """The results of all the splits, and the last split's model."""

    model: Model[Any]  # it already has the calibration that the run will save
    train: Table  # the rows that `model` was fitted on
    test: Evaluation
    test_predictions: list[list[Predictions]]  # calibrated, by split
    metrics: dict[str, Any]  # for metrics.json, apart from `test`


def measure(model_type: type[Model[Any]], table: Table, splits: list[Split], phases: Phases) -> Measurement:
    models = model_type.for_folds(phases.config, phases.resources, table)
    validations: list[Evaluation | None] = []
    tests: list[Evaluation | None] = []
    for number, split in enumerate(splits, 1):
        model = next(models)
        train = table.take(split.train)
        validation = table.take(split.validation) if len(split.validation) else None
        phases.fit(f"fold {number}" if len(splits) > 1 else "", model, train, validation)
        validations.append(None if validation is None else model.evaluate(validation))
        tests.append(model.evaluate(table.take(split.test), EXAMPLES) if len(split.test) else None)

    held_out = HeldOutPredictions(_predictions(validations), _predictions(tests), by_time=splits[-1].kind == "time")
    model.calibration = held_out.for_saved_model(phases.config.refit)
    test_predictions = held_out.calibrated_tests()

    record = split_record(table, splits)
    test = with_intervals(_combined(model_type, tests))
    test.reliability = reliability(list(chain(*test_predictions)))
    test.notes = [describe_split(record), *held_out.notes(model.calibration), *test.notes]
    metrics: dict[str, Any] = {
        "split": record,
        "validation": _combined(model_type, validations).to_json(),
    }
    if len(splits) > 1:
        metrics["folds"] = [fold.to_json() for fold in tests if fold]
    return Measurement(model, train, test, test_predictions, metrics)


def _predictions(evaluations: list[Evaluation | None]) -> list[list[Predictions]]:
    return [evaluation.predictions if evaluation else [] for evaluation in evaluations]


def _combined(model_type: type[Model[Any]], evaluations: list[Evaluation | None]) -> Evaluation:
    folds = [evaluation for evaluation in evaluations if evaluation]
    if not folds:
        return Evaluation({}, notes=["No rows were held out for this."])
    return model_type.combine(folds) if len(folds) > 1 else folds[0]
