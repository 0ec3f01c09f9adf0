"""(Post, possessee) pairs: a table with every possessee located and every label checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from models.possession.finder import Finder, Span
from models.possession.labels import TASKS, UNLABELLED, Labels, checked_labels
from stores.errors import InputError
from stores.tables import Table
from stores.tables.markup import PlainText
from stores.tables.possessees import first_mention, is_at

MOST_POSSESSEES = 500  # in one post: each pair carries a copy of its text


@dataclass(frozen=True)
class Pairs:
    table: Table  # one row for each pair
    spans: list[Span]

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, rows: Sequence[int] | np.ndarray) -> "Pairs":
        return Pairs(self.table.take(rows), [self.spans[row] for row in rows])

    @cached_property
    def plain(self) -> list[tuple[str, Span]]:
        """Each text as the models read it, without its HTML, and the span within that."""
        posts = zip(map(PlainText, self.table["text"]), self.spans, strict=True)
        return [(post.text, Span(span.text, post.from_written(span.start))) for post, span in posts]

    def contexts(self, reach: int) -> list[tuple[str, Span]]:
        """Each text cut to `reach` characters around its possessee, with the span within that."""
        contexts = []
        for text, span in self.plain:
            cut = max(0, span.start - reach)
            contexts.append((text[cut : span.end + reach], Span(span.text, span.start - cut)))
        return contexts


def find_pairs(table: Table, finder: Finder) -> Pairs:
    """The pair that each row gives, or the pairs found in its text when it gives none."""
    rows, spans = [], []
    for row, (text, (_, possessee, start)) in enumerate(zip(table["text"], table.row_keys(), strict=True)):
        given = possessee is not None or start is not None
        found = [locate(text, possessee, start, table.places[row])] if given else _find(text, finder)
        if len(found) > MOST_POSSESSEES:
            raise InputError(
                f"{table.places[row]} names {len(found):,} objects, and the limit is {MOST_POSSESSEES}. "
                "Split it into shorter posts."
            )
        rows += [row] * len(found)
        spans += found
    return Pairs(table.take(rows), spans)


def _find(text: str, finder: Finder) -> list[Span]:
    """Found in the text without its HTML, and placed in the text as written."""
    post = PlainText(text)
    places = [(post.to_written(span.start), post.to_written(span.end - 1) + 1) for span in finder.find(post.text)]
    return [Span(text[start:end], start) for start, end in places]


def read_labels(table: Table) -> Labels:
    columns = {task: table[task] for task in TASKS if task in table}
    labels = {task: np.full(len(table), UNLABELLED) for task in TASKS}
    for row in range(len(table)):
        cells = {task: column[row] for task, column in columns.items()}
        for task, label in checked_labels(cells, table.places[row]).items():
            if label is not None:
                labels[task][row] = TASKS[task].index(label)
    return labels


def labelled_pairs(table: Table) -> tuple[Pairs, Labels, np.ndarray]:
    """The rows that have at least one label, and their numbers in the table."""
    labels = read_labels(table)
    rows = np.flatnonzero((np.stack(list(labels.values())) != UNLABELLED).any(0))
    if not len(rows):
        raise InputError(
            f"{table.places.name} has no labels in the columns {', '.join(TASKS)}. "
            "`pool5 candidates` writes pairs to label, and `pool5 labels` joins the labels back."
        )
    table = table.take(rows)
    spans = [
        locate(text, possessee, start, table.places[row])
        for row, (text, (_, possessee, start)) in enumerate(zip(table["text"], table.row_keys(), strict=True))
    ]
    return Pairs(table, spans), {task: values[rows] for task, values in labels.items()}, rows


def locate(text: str, possessee: str | None, start: int | None, place: str) -> Span:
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
