"""Precision, recall and F1 for each label and macro-averaged, as in the paper's Tables 7 and 8."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from models.metrics import Ratio, Ratios, values_of
from models.possession.labels import TASKS, UNLABELLED, LabelCounts, Labels, Scores
from models.runs.results import MODEL, Evaluation

Confusions = dict[str, np.ndarray]  # task -> counts, (group of pairs, true label, predicted label)
GROUP_AXIS, TRUE_AXIS, PREDICTED_AXIS = range(3)
ScoredLabels = dict[str, list[int]]  # task -> the labels that have enough test examples to be scored


@dataclass
class FoldCounts:
    """Holds what was counted on one test part. The counts of several folds add up."""

    confusions: dict[str, Confusions]  # of MODEL and of each baseline
    training_counts: LabelCounts
    min_examples: int
    reposts: int = 0  # pairs with the text or picture of another post that was trained on
    unvalidated_tasks: list[str] = field(default_factory=list)  # those that could not stop early


def confusions(truth: Labels, scores: Scores, groups: np.ndarray) -> Confusions:
    """Count each task on the pairs that have its label. For type and anchors, those are the true possessions.

    `groups` numbers the pairs that are not independent, such as those of one post. They are resampled together.
    """
    counts = {}
    for task, task_scores in scores.items():
        is_labelled = truth[task] != UNLABELLED
        predicted = task_scores[is_labelled].argmax(axis=1)
        counts[task] = _zero_counts(groups.max() + 1, task)
        np.add.at(counts[task], (groups[is_labelled], truth[task][is_labelled], predicted), 1)
    return counts


def score(folds: Sequence[FoldCounts]) -> Evaluation:
    """Metrics over the predictions of all folds together, and with several folds their standard deviation."""
    min_examples = folds[0].min_examples
    pooled = {name: _concatenated([fold.confusions[name] for fold in folds]) for name in folds[0].confusions}
    test_counts = {task: counts.sum((GROUP_AXIS, PREDICTED_AXIS)) for task, counts in pooled[MODEL].items()}
    scored = {task: np.flatnonzero(counts >= min_examples).tolist() for task, counts in test_counts.items()}
    evaluation = Evaluation.of({name: _ratios(counts, scored) for name, counts in pooled.items()})

    if len(folds) > 1:
        fold_metrics = [values_of(_ratios(fold.confusions[MODEL], scored)) for fold in folds]
        for name in evaluation.metrics:
            values = [metrics[name] for metrics in fold_metrics if name in metrics]
            evaluation.spread[name] = float(np.std(values))

    evaluation.counts = _by_label_name(test_counts)
    for task, counts in test_counts.items():
        headline = f"{task}/{_macro_name(task, scored[task])}/f1"
        if headline in evaluation.metrics:
            evaluation.headlines[headline] = f"scored for {task}"
            evaluation.counts[f"scored for {task}"] = int(counts.sum())

    evaluation.notes = _notes_on_labels(folds, test_counts, scored)
    reposts = sum(fold.reposts for fold in folds)
    if reposts:
        evaluation.counts["pairs like a training post"] = reposts
        evaluation.notes.append(
            f"{reposts:,} of these pairs share their text or picture with another post that was trained on. Unless "
            "that is a placeholder picture, the figures flatter the model. If a fold column parts them, "
            "--set split=random keeps them together."
        )
    return evaluation


def _notes_on_labels(folds: Sequence[FoldCounts], test_counts: LabelCounts, scored: ScoredLabels) -> list[str]:
    """Say which labels and tasks had too few examples."""
    least = folds[0].min_examples
    training_counts = {task: np.min([fold.training_counts[task] for fold in folds], axis=0) for task in test_counts}
    untrained = [task for task in TASKS if task not in test_counts]
    unvalidated = [task for task in TASKS if any(task in fold.unvalidated_tasks for fold in folds)]
    names_by_note = {
        f"Too few examples to score (under {least}), and left out of the macro average": _rare(test_counts, least),
        f"Too few training examples to trust (under {least})": _rare(training_counts, least),
        "Not predicted, as training had no such labels": untrained,
        "No validation labels to stop early on, so the number of epochs was borrowed": unvalidated,
    }
    notes = [f"{note}: {', '.join(names)}." for note, names in names_by_note.items() if names]
    without_average = [task for task, labels in scored.items() if len(labels) < 2]
    if without_average:
        remedy = "Label more pairs" if len(folds) > 1 else "Train with --folds 5, which tests every pair, label more"
        notes.append(
            f"No macro average for {', '.join(without_average)}: that needs two labels with {least} examples each. "
            f"{remedy}, or accept rougher figures with a lower --set min_examples."
        )
    return notes


def _rare(counts: LabelCounts, least: int) -> list[str]:
    return [f"{name} ({count})" for name, count in _by_label_name(counts).items() if count < least]


def _by_label_name(counts: LabelCounts) -> dict[str, int]:
    """Such as {"existence/yes": 12, ...}."""
    named = {}
    for task, task_counts in counts.items():
        for label, count in zip(TASKS[task], task_counts.tolist(), strict=True):
            named[f"{task}/{label}"] = count
    return named


def _zero_counts(groups: int, task: str) -> np.ndarray:
    labels = len(TASKS[task])
    return np.zeros((groups, labels, labels), int)


def _concatenated(folds: Sequence[Confusions]) -> Confusions:
    """The groups of all folds. A fold that did not train a task has zero counts for it."""
    group_counts = [max(map(len, fold.values()), default=0) for fold in folds]
    pooled = {}
    for task in TASKS:
        if any(task in fold for fold in folds):
            parts = [fold.get(task, _zero_counts(size, task)) for fold, size in zip(folds, group_counts, strict=True)]
            pooled[task] = np.concatenate(parts)
    return pooled


def _macro_name(task: str, labels: list[int]) -> str:
    """An average over only some of the labels is an easier measure, so it has another name."""
    if len(labels) == len(TASKS[task]):
        return "macro"
    names = "+".join(TASKS[task][label] for label in labels)
    return f"macro({names})"


def _ratios(confusions: Confusions, scored: ScoredLabels) -> Ratios:
    """Every metric, with each task's macro-F1 first."""
    headlines: Ratios = {}
    details: Ratios = {}
    for task, counts in confusions.items():
        # Each of these is (groups, labels).
        correct = counts.diagonal(axis1=TRUE_AXIS, axis2=PREDICTED_AXIS)
        true = counts.sum(PREDICTED_AXIS)
        predicted = counts.sum(TRUE_AXIS)
        denominators = {"precision": predicted, "recall": true, "f1": (predicted + true) / 2}

        labels_by_name = {TASKS[task][label]: [label] for label in scored[task]}
        macro = _macro_name(task, scored[task])
        if len(scored[task]) > 1:
            labels_by_name[macro] = scored[task]
        for name, labels in labels_by_name.items():
            for measure, denominator in denominators.items():
                details[f"{task}/{name}/{measure}"] = Ratio(correct[:, labels], denominator[:, labels], empty=0)
        if macro in labels_by_name:
            headlines[f"{task}/{macro}/f1"] = details[f"{task}/{macro}/f1"]
    return headlines | details
