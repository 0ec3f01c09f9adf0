"""Folding new questions into a trained default. Its vocabulary, its categories and its rankers' weights stay."""

import numpy as np

from models.cqa.default.evidence import Evidence, fit_probes
from models.cqa.default.features import MIN_PICTURES
from models.cqa.default.growth import categories_due, count_unknown_categories, listed, new_experts
from models.cqa.default.memory import Memory
from models.cqa.default.names import Names, picture_prompts
from models.cqa.default.scorer import DefaultScorer
from models.cqa.labels import CATEGORIES, COLUMNS, EXPERTS, MIN_QUESTIONS, labels_of
from stores.errors import InputError
from stores.tables import Table

# Fitting the probes takes time for every remembered question, so it waits until this share of them is new.
REFIT_SHARE = 0.05


def update(scorer: DefaultScorer, table: Table) -> list[str]:
    """Gives the reasons why a full training is due."""
    before, age, config = scorer.memory, scorer.age, scorer.config
    assert before is not None
    new = Memory.of(table, scorer.reader.read(table), scorer.tasks)
    after = before.joined(new)
    after.date_as_latest(np.setdiff1d(new.ids, before.ids))
    for task in scorer.tasks:
        if not len(after.labelled(task)):
            raise InputError(f"These rows would leave no question with the run's {task}. Run a full `train` on them.")
    lost_pictures = after.drop_pictures(scorer.resources.store.removed())
    age.added += after.known_count - len(before)
    age.unlearned += len(table)

    due = _beyond_the_run(scorer, table)
    if categories := scorer.tasks.get(CATEGORIES):
        names = count_unknown_categories(table, np.isin(new.ids, before.ids), categories)
        due += categories_due(names, categories, age.trained + age.added, config)
    if experts := scorer.tasks.get(EXPERTS):
        users, room = new_experts(table, after, experts, config), config.max_experts - len(experts)
        scorer.tasks[EXPERTS] = experts.extended(users[:room])
        after.add_experts(users[:room])
        if users[room:]:
            due.append(
                f"The pool of {config.max_experts:,} experts has no room for {listed(users[room:])}. "
                "A full `train` chooses it again, and max_experts sets its size."
            )

    # Probes that learned from more questions than are remembered would lose by being fitted again.
    refit = age.all_remembered and (lost_pictures > 0 or age.unlearned >= REFIT_SHARE * len(after))
    if refit:
        age.unlearned = 0
    scorer.memory = after.latest()
    age.all_remembered &= len(scorer.memory) == after.known_count
    for task in scorer.tasks:
        _move_on(scorer, task, before, after, refit)
    return due


def _move_on(scorer: DefaultScorer, task: str, before: Memory, after: Memory, refit: bool) -> None:
    """Bring one task's counts, probes, history and biases up to date."""
    assert scorer.memory is not None
    old, new = (memory.truth[task][memory.labelled(task)] for memory in (before, after))
    added = new.shape[1] - old.shape[1]
    scorer.tasks[task] = scorer.tasks[task].recounted(np.pad(old, [(0, 0), (0, added)]), new)
    probes = scorer.evidence[task].probes
    if refit:
        probes = fit_probes(after, task, scorer.reader.constants)
    elif added:
        more = fit_probes(after, task, scorer.reader.constants, first_label=old.shape[1])
        probes = {name: np.concatenate([weights, more[name]], axis=2) for name, weights in probes.items()}
    scorer.evidence[task] = Evidence.of(probes, scorer.memory, task, scorer.reader)
    scorer.rankers[task].follow(old, new)
    if added:
        labels = scorer.tasks[task]
        scorer.names[task] = Names(labels, scorer.reader, picture_prompts(labels, scorer.reader))


def _beyond_the_run(scorer: DefaultScorer, table: Table) -> list[str]:
    """Sentences on what the new questions bring that the run has no part for."""
    due, age, config = [], scorer.age, scorer.config
    for task in sorted(COLUMNS.keys() - scorer.tasks.keys()):
        if config.tasks == "both" and sum(map(bool, labels_of(task, table))) >= MIN_QUESTIONS:
            due.append(f"The new questions have {COLUMNS[task]}, and the run has no {task}. A full `train` adds them.")
    reads_pictures = any(ranker.picture for ranker in scorer.rankers.values())
    if config.pictures and not reads_pictures and table.filled("image") >= MIN_PICTURES:
        due.append("The new questions have pictures, and the run reads none. A full `train` learns from them.")
    if age.added > age.trained:
        due.append(
            f"Updates have added {age.added:,} questions to the {age.trained:,} that the run was trained on. "
            "A full `train` learns their new words, and weighs the evidence and calibrates the scores again."
        )
    return due
