"""Turns scores into the rows that `predict` writes, the predictions that a run saves, and the report's examples.

Labels are decided by the `scores`. The `probabilities` are what is written beside them.
"""

from itertools import chain
from typing import Any

import numpy as np

from models.possession.labels import ONLY_IF_POSSESSED, TASKS, UNLABELLED, Labels, PairLabels, Scores
from models.possession.pairs import Pairs
from models.runs.predictions import Predictions
from models.runs.results import Example

PROBABILITY_COLUMNS = {task: [f"prob_{task}_{label}" for label in labels] for task, labels in TASKS.items()}
COLUMNS = ("post_id", "possessee", "start", *TASKS, *chain.from_iterable(PROBABILITY_COLUMNS.values()))
DECIMALS = 6


def predicted_rows(pairs: Pairs, scores: Scores, probabilities: Scores) -> list[dict[str, Any]]:
    """One row with all of `COLUMNS` for each pair. A task with no label in a row has no probabilities there."""
    rows = []
    for row, key in enumerate(_keys(pairs)):
        labels = _decide(scores, row)
        values = key | labels
        for task, columns in PROBABILITY_COLUMNS.items():
            for index, column in enumerate(columns):
                values[column] = round(float(probabilities[task][row, index]), DECIMALS) if labels[task] else None
        rows.append(values)
    return rows


def labelled_predictions(pairs: Pairs, truth: Labels, scores: Scores, probabilities: Scores) -> list[Predictions]:
    """Each task's predictions on the pairs that have its label."""
    keys = _keys(pairs)
    by_task = []
    for task in scores:
        rows = np.flatnonzero(truth[task] != UNLABELLED)
        if not len(rows):
            continue
        names = TASKS[task]
        predictions = Predictions(
            task,
            keys=[keys[row] for row in rows],
            labels=np.tile(np.array(names, object), (len(rows), 1)),
            scores=probabilities[task][rows].astype(float),
            predicted=[[names[label]] for label in scores[task][rows].argmax(axis=1)],
            truth=[[names[label]] for label in truth[task][rows]],
            exclusive=True,
        )
        by_task.append(predictions)
    return by_task


def report_examples(pairs: Pairs, truth: Labels, scores: Scores, count: int) -> list[Example]:
    """The labels of existence take turns, or the report of a skewed set would show nothing but "never"."""
    rank_within_label = np.zeros(len(pairs), int)
    for label in np.unique(truth["existence"]):
        has_label = truth["existence"] == label
        rank_within_label[has_label] = np.arange(has_label.sum())
    rows = np.argsort(rank_within_label, kind="stable")[:count]
    return [_example(pairs, truth, scores, row) for row in rows]


def _example(pairs: Pairs, truth: Labels, scores: Scores, row: int) -> Example:
    text = pairs.table["text"][row]
    span = pairs.spans[row]
    bracketed_text = f"{text[: span.start]}[{span.text}]{text[span.end :]}"
    true_indices = {task: truth[task][row] for task in TASKS}
    return Example(
        pairs.table.ids[row],
        bracketed_text.split(),
        predicted=[f"{task}: {label}" for task, label in _decide(scores, row).items() if label],
        truth=[f"{task}: {TASKS[task][index]}" for task, index in true_indices.items() if index != UNLABELLED],
        image_hash=pairs.table.image_hashes[row],
        caption=f"possessee: {span.text}",
    )


def _keys(pairs: Pairs) -> list[dict[str, Any]]:
    rows = zip(pairs.table.ids, pairs.spans, strict=True)
    return [{"post_id": post_id, "possessee": span.text, "start": span.start} for post_id, span in rows]


def _decide(scores: Scores, row: int) -> PairLabels:
    """One pair's six labels. Type and the anchors are empty unless existence is yes."""
    labels: PairLabels = dict.fromkeys(TASKS)
    for task, names in TASKS.items():  # existence comes first
        applies = task not in ONLY_IF_POSSESSED or labels["existence"] == "yes"
        if applies and task in scores:
            labels[task] = names[scores[task][row].argmax()]
    return labels
