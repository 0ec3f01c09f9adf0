"""Precision, recall and F1 for each label and macro-averaged, as in the paper's Tables 7 and 8."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from models.metrics import Ratio, Ratios, values_of
from models.possession.labels import TASKS, UNLABELLED, Labels, Probabilities
from models.runs.results import MODEL, Evaluation

MEASURES = ("precision", "recall", "f1")

Confusions = dict[str, np.ndarray]  # task -> counts, (group of pairs, true label, predicted label)


@dataclass
class Outcome:
    """Counts that add up over folds."""

    confusions: dict[str, Confusions]  # of MODEL and of each baseline
    trained: dict[str, np.ndarray]  # task -> the training examples of each label
    min_examples: int
    reposts: int = 0  # pairs with the text or picture of another post that was trained on
    unvalidated: list[str] = field(default_factory=list)  # tasks that could not stop early


def confusions(truth: Labels, probabilities: Probabilities, groups: np.ndarray) -> Confusions:
    """Each task on the pairs that have its label: for type and anchors, the true possessions.

    `groups` numbers the pairs that are not independent, such as those of one post. They are resampled together.
    """
    counted = {}
    for task, scores in probabilities.items():
        known = truth[task] != UNLABELLED
        counted[task] = _no_counts(groups.max() + 1, task)
        np.add.at(counted[task], (groups[known], truth[task][known], scores[known].argmax(1)), 1)
    return counted


def score(outcomes: Sequence[Outcome]) -> Evaluation:
    """Metrics over the pooled predictions, and with several folds their standard deviation."""
    least = outcomes[0].min_examples
    pooled = {name: _joined([o.confusions[name] for o in outcomes]) for name in outcomes[0].confusions}
    tested = {task: matrices.sum((0, 2)) for task, matrices in pooled[MODEL].items()}
    sound = {task: counts >= least for task, counts in tested.items()}
    evaluation = Evaluation.of({name: _ratios(matrices, sound) for name, matrices in pooled.items()})
    if len(outcomes) > 1:
        folds = [values_of(_ratios(outcome.confusions[MODEL], sound)) for outcome in outcomes]
        evaluation.spread = {
            name: float(np.std([fold[name] for fold in folds if name in fold])) for name in evaluation.metrics
        }
    trained = {task: np.min([o.trained[task] for o in outcomes], 0) for task in TASKS}
    evaluation.counts = {f"{task}/{TASKS[task][i]}": int(n) for task in tested for i, n in enumerate(tested[task])}
    for task, counts in tested.items():
        if (headline := f"{task}/{_macro(task, sound[task])}/f1") in evaluation.metrics:
            evaluation.headlines[headline] = f"scored for {task}"
            evaluation.counts[f"scored for {task}"] = int(counts.sum())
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


def _no_counts(groups: int, task: str) -> np.ndarray:
    return np.zeros((groups, len(TASKS[task]), len(TASKS[task])), int)


def _joined(folds: Sequence[Confusions]) -> Confusions:
    """The groups of all folds. A fold that did not train a task has no counts for it."""
    sizes = [max(map(len, fold.values()), default=0) for fold in folds]
    return {
        task: np.concatenate([fold.get(task, _no_counts(size, task)) for fold, size in zip(folds, sizes, strict=True)])
        for task in TASKS
        if any(task in fold for fold in folds)
    }


def _few(counts: dict[str, np.ndarray], least: int) -> list[str]:
    return [f"{task}/{TASKS[task][i]} ({n})" for task in counts for i, n in enumerate(counts[task]) if n < least]


def _macro(task: str, sound: np.ndarray) -> str:
    """An average over fewer labels is another, easier measure, so it has another name."""
    return "macro" if sound.all() else f"macro({'+'.join(np.array(TASKS[task])[sound])})"


def _ratios(matrices: Confusions, sound: dict[str, np.ndarray]) -> Ratios:
    headlines: Ratios = {}
    details: Ratios = {}
    for task, matrix in matrices.items():
        right, true, predicted = matrix.diagonal(axis1=1, axis2=2), matrix.sum(2), matrix.sum(1)  # (group, label)
        denominators = dict(zip(MEASURES, (predicted, true, (predicted + true) / 2), strict=True))
        scored = np.flatnonzero(sound[task]).tolist()
        averaged = {TASKS[task][label]: [label] for label in scored}
        macro = _macro(task, sound[task])
        if len(scored) > 1:
            averaged[macro] = scored
        for name, labels in averaged.items():
            for measure, below in denominators.items():
                details[f"{task}/{name}/{measure}"] = Ratio(right[:, labels], below[:, labels], empty=0)
        if macro in averaged:
            headlines[f"{task}/{macro}/f1"] = details[f"{task}/{macro}/f1"]
    return headlines | details
