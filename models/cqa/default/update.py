"""Adding new questions to a trained default. Its vocabulary, its categories and its networks' weights stay the same."""

from dataclasses import replace

import numpy as np

from models.cqa.default.evidence import EvidenceBuilder
from models.cqa.default.names import NameMatcher, picture_prompts
from models.cqa.default.new_labels import count_dropped_categories, new_experts
from models.cqa.default.probes import Probes
from models.cqa.default.questions import LabelledQuestions
from models.cqa.default.scorer import DefaultScorer
from models.cqa.labels import CATEGORIES, COLUMNS, EXPERTS, MIN_QUESTIONS, labels_of, min_questions
from models.pictures.choice import MIN_PICTURES
from stores.errors import InputError
from stores.tables import Table

# Fitting the probes takes time for every saved question, so it waits until this share of them is new.
REFIT_SHARE = 0.05
NAMES_SHOWN = 5  # in a message


def update(scorer: DefaultScorer, table: Table) -> list[str]:
    """Add the table's questions to the scorer in place, and return the reasons why a full training is due."""
    before = scorer.questions
    assert before is not None
    new = LabelledQuestions.of(table, scorer.reader.read(table), scorer.tasks)
    after = before.merged_with(new)
    after.date_as_latest(np.setdiff1d(new.ids, before.ids))
    for task in scorer.tasks:
        if not len(after.labelled_rows(task)):
            raise InputError(f"These rows would leave no question with the run's {task}. Run a full `train` on them.")
    after.drop_pictures(scorer.resources.store.removed())
    # A picture that leaves with its edited question may be one that is removed, now or later.
    lost_pictures = set(before.image_hashes) - set(after.image_hashes) - {None}

    counts = scorer.counts
    counts.added += after.known_count - len(before)
    counts.unlearned += len(table)

    reasons = _reasons_to_train(scorer, table)
    if CATEGORIES in scorer.tasks:
        reasons += _count_new_categories(scorer, table, is_replacement=np.isin(new.ids, before.ids))
    if EXPERTS in scorer.tasks:
        reasons += _add_new_experts(scorer, table, after)

    probes_are_stale = bool(lost_pictures) or counts.unlearned >= REFIT_SHARE * len(after)
    # Probes that learned from more questions than the run saves would get worse by being fitted again.
    refit = probes_are_stale and counts.all_remembered
    if refit:
        counts.unlearned = 0
    scorer.questions = after.latest()
    if len(scorer.questions) < after.known_count:
        counts.all_remembered = False
    for task in scorer.tasks:
        _update_task(scorer, task, before, after, refit)
    return reasons


def _update_task(
    scorer: DefaultScorer, task: str, before: LabelledQuestions, after: LabelledQuestions, refit: bool
) -> None:
    """Bring one task's label counts, probes, history and biases up to date."""
    assert scorer.questions is not None
    reader = scorer.reader
    old_truth = before.truth[task][before.labelled_rows(task)]
    new_truth = after.truth[task][after.labelled_rows(task)]
    old_labels = old_truth.shape[1]
    added_labels = new_truth.shape[1] - old_labels

    widened_old_truth = np.pad(old_truth, [(0, 0), (0, added_labels)])
    labels = scorer.tasks[task].recounted(widened_old_truth, new_truth)
    scorer.tasks[task] = labels

    probes = scorer.builders[task].probes
    if refit:
        probes = Probes.fit(after, task, reader.constants)
    elif added_labels:
        probes = probes.followed_by(Probes.fit(after, task, reader.constants, first_label=old_labels))
    scorer.builders[task] = EvidenceBuilder.of(probes, scorer.questions, task, reader)
    scorer.networks[task].shift_biases(old_truth, new_truth)
    if added_labels:
        scorer.names[task] = NameMatcher(labels, reader, picture_prompts(labels, reader))


def _count_new_categories(scorer: DefaultScorer, table: Table, is_replacement: np.ndarray) -> list[str]:
    """Count the categories that the run cannot assign, and say which of them a full training would add."""
    categories = scorer.tasks[CATEGORIES]
    dropped = count_dropped_categories(table, is_replacement, categories)
    scorer.tasks[CATEGORIES] = replace(categories, dropped=dropped)

    needed = min_questions(scorer.counts.trained + scorer.counts.added, scorer.config)
    common = [name for name, count in dropped.items() if count >= needed]
    new_and_rare = [name for name, count in dropped.items() if count < needed and name not in categories.dropped]
    reasons = []
    if common:
        reasons.append(f"Only a full `train` can add these categories, which are common enough: {_quoted(common)}.")
    if new_and_rare:
        reasons.append(
            f"These categories are new: {_quoted(new_and_rare)}. "
            f"A full `train` adds each once it has {needed:,} questions."
        )
    return reasons


def _add_new_experts(scorer: DefaultScorer, table: Table, questions: LabelledQuestions) -> list[str]:
    """Add the answerers who qualify as experts, and say if there is no room for some."""
    experts = scorer.tasks[EXPERTS]
    limit = scorer.config.max_experts
    users = new_experts(table, questions, experts, scorer.config)
    room = limit - len(experts)
    admitted = users[:room]
    left_out = users[room:]
    scorer.tasks[EXPERTS] = experts.extended(admitted)
    questions.add_experts(admitted)
    if not left_out:
        return []
    return [
        f"The pool of {limit:,} experts has no room for {_quoted(left_out)}. "
        "A full `train` chooses it again, and max_experts sets its size."
    ]


def _reasons_to_train(scorer: DefaultScorer, table: Table) -> list[str]:
    """Say if the new questions bring a new task or the first pictures, or if updates have doubled the run."""
    config = scorer.config
    counts = scorer.counts
    reasons = []
    for task, column in COLUMNS.items():
        is_wanted = config.tasks == "both" and task not in scorer.tasks
        if is_wanted and sum(map(bool, labels_of(task, table))) >= MIN_QUESTIONS:
            reasons.append(f"The new questions have {column}, and the run has no {task}. A full `train` adds them.")
    reads_pictures = any(network.picture is not None for network in scorer.networks.values())
    if config.pictures and not reads_pictures and table.filled("image") >= MIN_PICTURES:
        reasons.append("The new questions have pictures, and the run reads none. A full `train` learns from them.")
    if counts.added > counts.trained:
        reasons.append(
            f"Updates have added {counts.added:,} questions to the {counts.trained:,} that the run was trained on. "
            "A full `train` learns their new words, and weighs the evidence and calibrates the scores again."
        )
    return reasons


def _quoted(names: list[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:NAMES_SHOWN])
    hidden = len(names) - NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
