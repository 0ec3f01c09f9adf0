"""Turning a scorer's scores for a labelled table into metrics, counts, notes and the report's examples."""

from typing import Any

import numpy as np

from models.cqa.labels import CATEGORIES, COLUMNS, EXPERTS, labels_of
from models.cqa.metrics import by_category, category_ratios, expert_ratios
from models.cqa.scorer import Scorer, Scores
from models.cqa.text import question_texts, split
from models.metrics import Ratios
from models.runs.results import MODEL, Evaluation, Example
from stores.tables import Table

BASELINE = "most frequent"
HEADLINES = {CATEGORIES: ("micro_f1", "exact_match"), EXPERTS: ("mrr",)}
RARE_LABELS = {CATEGORIES: "categories too rare to learn", EXPERTS: "answerers outside the pool of experts"}
LABEL_PREFIXES = {CATEGORIES: "", EXPERTS: "@"}  # the report shows the labels of both tasks in one list
EXAMPLE_WORDS = 80


def measure(scorer: Scorer, table: Table, scores: dict[str, np.ndarray]) -> Evaluation:
    """An evaluation without its predictions and examples. `scores` has an array for each of the run's tasks."""
    result = Evaluation.of(_ratios(scorer, table, scores))
    result.counts["questions"] = len(table)
    for task, column in COLUMNS.items():
        if task in scores:
            _add_task_details(result, scorer, task, table, scores[task])
        elif scorer.config.tasks == "both" and any(labels_of(task, table)):
            result.notes.append(f"The run has no {task}: too few training questions had common {column}.")
    return result


def make_examples(
    table: Table, scores: dict[str, Scores], predictions: list[dict[str, Any]], max_words: int
) -> list[Example]:
    """An example for each question, with the word and region weights of the first task."""
    explained = next(iter(scores.values()))
    texts = question_texts(table).wholes
    truths = {task: labels_of(task, table) for task in scores}
    examples = []
    for row, prediction in enumerate(predictions):
        words = split(texts[row])[: min(EXAMPLE_WORDS, max_words)]
        example = Example(
            prediction["question_id"],
            words,
            predicted=[LABEL_PREFIXES[task] + name for task in scores for name in prediction[task]],
            truth=[LABEL_PREFIXES[task] + name for task in scores for name in truths[task][row]],
            image_hash=table.image_hashes[row],
            text=texts[row],
        )
        if explained.words is not None:
            example.word_weights = explained.words[row, : len(words)].tolist()
        if example.image_hash and explained.regions is not None:
            example.region_weights = explained.regions[row].tolist()
        if example.image_hash and prediction["picture_weight"] is not None:
            example.caption = f"picture weight {prediction['picture_weight']:.2f}"
        examples.append(example)
    return examples


def _ratios(scorer: Scorer, table: Table, scores: dict[str, np.ndarray]) -> dict[str, Ratios]:
    """The metrics of the model and of the baseline. Each task's are over the questions that have one of its labels."""
    model: Ratios = {}
    baseline: Ratios = {}
    for task, labels in scorer.tasks.items():
        truth = labels.matrix(table)
        if not truth.any():
            continue
        frequencies = np.where(labels.is_asker(table), -np.inf, np.array(labels.counts, dtype=np.float32))
        if task == CATEGORIES:
            model |= category_ratios(scores[task], scorer.assign(scores[task]), truth)
            baseline |= category_ratios(frequencies, labels.assign(frequencies, threshold=np.inf), truth)
        else:
            model |= expert_ratios(scores[task], truth)
            baseline |= expert_ratios(frequencies, truth)
    return {MODEL: model, BASELINE: baseline} if model else {MODEL: model}


def _add_task_details(result: Evaluation, scorer: Scorer, task: str, table: Table, scores: np.ndarray) -> None:
    """Add one task's counts and notes, and for categories the results of each."""
    labels = scorer.tasks[task]
    truth = labels.matrix(table)
    is_scored = truth.any(1)
    scored = int(is_scored.sum())
    result.counts |= {task: len(labels), f"scored for {task}": scored}
    result.headlines |= dict.fromkeys(HEADLINES[task], f"scored for {task}")
    result.dropped |= labels.dropped

    left_out = sum(map(bool, labels_of(task, table))) - scored
    if left_out:
        result.counts[f"left out for {task}"] = left_out
        result.notes.append(f"The questions left out for {task} have only {RARE_LABELS[task]}.")
    if not scored:
        result.notes.append(f"No question here has known {COLUMNS[task]}, so {task} cannot be scored.")
    elif task == CATEGORIES:
        result.categories = by_category(labels.names, scorer.assign(scores[is_scored]), truth[is_scored])
