"""Precision, recall and F1 for each label and macro-averaged, as in the paper's Tables 7 and 8."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from models.possession.labels import TASKS, UNLABELLED, Labels, Probabilities
from models.runs.results import Evaluation

MEASURES = ("precision", "recall", "f1")
MODEL = "model"

Confusions = dict[str, np.ndarray]  # task -> counts, (true label, predicted label)


@dataclass
class Outcome:
    """Counts that add up over folds."""

    confusions: dict[str, Confusions]  # of MODEL and of each baseline
    trained: dict[str, np.ndarray]  # task -> the training examples of each label
    min_examples: int
    reposts: int = 0  # pairs with the text or picture of another post that was trained on
    unvalidated: list[str] = field(default_factory=list)  # tasks that could not stop early


def confusions(truth: Labels, probabilities: Probabilities) -> Confusions:
    """Each task on the pairs that have its label: for type and anchors, the true possessions."""
    counted = {}
    for task, scores in probabilities.items():
        known = truth[task] != UNLABELLED
        counted[task] = np.zeros((len(TASKS[task]),) * 2, int)
        np.add.at(counted[task], (truth[task][known], scores[known].argmax(1)), 1)
    return counted


def score(outcomes: Sequence[Outcome]) -> Evaluation:
    """Metrics over the pooled predictions, and with several folds their standard deviation."""
    least = outcomes[0].min_examples
    pooled = {name: _added([o.confusions[name] for o in outcomes]) for name in outcomes[0].confusions}
    tested = {task: matrix.sum(1) for task, matrix in pooled[MODEL].items()}
    sound = {task: counts >= least for task, counts in tested.items()}
    scores = {name: _metrics(matrices, sound) for name, matrices in pooled.items()}
    evaluation = Evaluation(scores.pop(MODEL), scores)
    if len(outcomes) > 1:
        folds = [_metrics(outcome.confusions[MODEL], sound) for outcome in outcomes]
        evaluation.spread = {
            name: float(np.std([fold[name] for fold in folds if name in fold])) for name in evaluation.metrics
        }
    trained = {task: np.min([o.trained[task] for o in outcomes], 0) for task in TASKS}
    evaluation.counts = {f"{task}/{TASKS[task][i]}": int(n) for task in tested for i, n in enumerate(tested[task])}
    notes = {
        f"Too few examples to score (under {least}), and left out of the macro average": _few(tested, least),
        f"Too few training examples to trust (under {least})": _few({t: trained[t] for t in tested}, least),
        "Not predicted, as training had no such labels": [task for task in TASKS if task not in tested],
        "No validation labels to stop early on, so the number of epochs was borrowed": [
            task for task in TASKS if any(task in outcome.unvalidated for outcome in outcomes)
        ],
    }
    evaluation.notes = [f"{note}: {', '.join(names)}." for note, names in notes.items() if names]
    if unscored := [task for task in tested if sound[task].sum() < 2]:
        more = "Label more pairs" if len(outcomes) > 1 else "Train with --folds 5, which tests every pair, label more"
        evaluation.notes.append(
            f"No macro average for {', '.join(unscored)}: that needs two labels with {least} examples each. "
            f"{more}, or accept rougher figures with a lower --set min_examples."
        )
    if reposts := sum(outcome.reposts for outcome in outcomes):
        evaluation.counts["pairs like a training post"] = reposts
        evaluation.notes.append(
            f"{reposts:,} of these pairs share their text or picture with another post that was trained on. Unless "
            "that is a placeholder picture, the figures flatter the model. If a fold column parts them, "
            "--set split=random keeps them together."
        )
    return evaluation


def _added(parts: Sequence[Confusions]) -> Confusions:
    found = {task: [part[task] for part in parts if task in part] for task in TASKS}
    return {task: np.sum(matrices, 0) for task, matrices in found.items() if matrices}


def _few(counts: dict[str, np.ndarray], least: int) -> list[str]:
    return [f"{task}/{TASKS[task][i]} ({n})" for task in counts for i, n in enumerate(counts[task]) if n < least]


def _metrics(matrices: Confusions, sound: dict[str, np.ndarray]) -> dict[str, float]:
    headlines: dict[str, float] = {}
    details: dict[str, float] = {}
    for task, matrix in matrices.items():
        right, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        values = right / np.maximum([predicted, true, (predicted + true) / 2], 1)  # (measure, label)
        names = [name for name, enough in zip(TASKS[task], sound[task], strict=True) if enough]
        columns = dict(zip(names, values[:, sound[task]].T, strict=True))
        if len(names) > 1:
            # An average over fewer labels is another, easier measure, so it has another name.
            macro = "macro" if sound[task].all() else f"macro({'+'.join(names)})"
            columns[macro] = values[:, sound[task]].mean(1)
            headlines[f"{task}/{macro}/f1"] = float(columns[macro][-1])
        for name, column in columns.items():
            details |= {f"{task}/{name}/{measure}": float(v) for measure, v in zip(MEASURES, column, strict=True)}
    return headlines | details
