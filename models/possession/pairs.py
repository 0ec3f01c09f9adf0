"""Turns a table into (post, possessee) pairs, with every possessee located in its text and every label checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from models.possession.finder import Finder
from models.possession.labels import TASKS, UNLABELLED, Labels, PairLabels, checked_labels
from models.possession.tokens import Span
from stores.errors import InputError
from stores.tables import Table
from stores.tables.markup import PlainText
from stores.tables.possessees import first_mention, is_at

MOST_POSSESSEES = 500  # in one post: each pair carries a copy of its text


class Context(NamedTuple):
    """A text, and the possessee's place in that text."""

    text: str
    possessee: Span


@dataclass(frozen=True)
class Pairs:
    """Holds one table row and one possessee for each pair."""

    table: Table
    spans: list[Span]  # in the text as it is written

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, rows: Sequence[int] | np.ndarray) -> "Pairs":
        return Pairs(self.table.take(rows), [self.spans[row] for row in rows])

    @cached_property
    def without_html(self) -> list[Context]:
        """Each whole post as the models read it."""
        contexts = []
        for text, span in zip(self.table["text"], self.spans, strict=True):
            post = PlainText(text)
            contexts.append(Context(post.text, Span(span.text, post.from_written(span.start))))
        return contexts

    def contexts(self, reach: int) -> list[Context]:
        """Each post without its HTML, cut to `reach` characters on either side of the possessee."""
        contexts = []
        for text, span in self.without_html:
            start = max(0, span.start - reach)
            contexts.append(Context(text[start : span.end + reach], Span(span.text, span.start - start)))
        return contexts


class LabelledPairs(NamedTuple):
    """Holds the pairs of a table that have at least one label."""

    pairs: Pairs
    labels: Labels
    rows: np.ndarray  # the row of each pair in that table


def find_pairs(table: Table, finder: Finder) -> Pairs:
    """The pair that each row gives, or the pairs found in its text when it gives none."""
    rows = []
    spans = []
    for row, (_, possessee, start) in enumerate(table.row_keys()):
        text = table["text"][row]
        if possessee is None and start is None:
            found = _find_in_html(text, finder)
        else:
            found = [_locate(text, possessee, start, table.places[row])]
        if len(found) > MOST_POSSESSEES:
            raise InputError(
                f"{table.places[row]} names {len(found):,} objects, and the limit is {MOST_POSSESSEES}. "
                "Split it into shorter posts."
            )
        rows += [row] * len(found)
        spans += found
    return Pairs(table.take(rows), spans)


def _find_in_html(text: str, finder: Finder) -> list[Span]:
    """Search the text without its HTML, and give the possessees' places in the text as it is written."""
    post = PlainText(text)
    spans = []
    for span in finder.find(post.text):
        start = post.to_written(span.start)
        last = post.to_written(span.end - 1)
        spans.append(Span(text[start : last + 1], start))
    return spans


def labelled_pairs(table: Table) -> LabelledPairs:
    labels = _label_indices(table)
    has_label = np.any([indices != UNLABELLED for indices in labels.values()], axis=0)
    rows = np.flatnonzero(has_label)
    if not len(rows):
        raise InputError(
            f"{table.places.name} has no labels in the columns {', '.join(TASKS)}. "
            "`pool5 candidates` writes pairs to label, and `pool5 labels` joins the labels back."
        )
    labelled = table.take(rows)
    spans = []
    for row, (_, possessee, start) in enumerate(labelled.row_keys()):
        spans.append(_locate(labelled["text"][row], possessee, start, labelled.places[row]))
    return LabelledPairs(Pairs(labelled, spans), {task: indices[rows] for task, indices in labels.items()}, rows)


def labels_by_row(table: Table) -> list[PairLabels]:
    columns = {task: table[task] for task in TASKS if task in table}
    labels = []
    for row in range(len(table)):
        cells = {task: column[row] for task, column in columns.items()}
        labels.append(checked_labels(cells, table.places[row]))
    return labels


def _label_indices(table: Table) -> Labels:
    indices = {task: np.full(len(table), UNLABELLED) for task in TASKS}
    for row, labels in enumerate(labels_by_row(table)):
        for task, label in labels.items():
            if label is not None:
                indices[task][row] = TASKS[task].index(label)
    return indices


def _locate(text: str, possessee: str | None, start: int | None, place: str) -> Span:
    """The possessee at `start`, or without one its first mention as a whole word."""
    if possessee is None:
        raise InputError(f"{place} has a label or a start but no possessee. Name the object in that column.")
    if start is not None and is_at(text, possessee, start):
        return Span(possessee, start)
    first = first_mention(text, possessee)
    if first is None:
        raise InputError(f"{place}: the possessee {possessee[:40]!r} is not in the text. Write it as the post does.")
    if start is not None:
        raise InputError(
            f"{place}: the possessee {possessee[:40]!r} is at character {first} of the "
            f"text, counting from 0, and start says {start}. Correct start or empty it. If this "
            "file came from `pool5 candidates`, join it to its posts with `pool5 labels` first."
        )
    return Span(possessee, first)
