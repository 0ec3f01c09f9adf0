"""Writes the spreadsheets that people label, and reads the labels back from them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.possession.labels import TASKS, PairLabels, checked_labels
from models.possession.pairs import Pairs
from models.possession.tokens import Span
from stores.errors import InputError
from stores.files import StrPath
from stores.tables import Table, cells, write_rows
from stores.tables.files import read_file

# A pair's id holds all that is needed to find it in the posts again, so no other state is kept.
PAIR_ID = re.compile(r"(?P<post>p[0-9a-f]{16})_(?P<start>\d{1,7})_(?P<end>\d{1,7})")
_FIRST_COLUMNS = ("pair_id", "possessee", "text", "image")
_LAST_COLUMNS = (*TASKS, "post_id", "start")
CANDIDATE_COLUMNS = (*_FIRST_COLUMNS, *_LAST_COLUMNS)
DISPUTE_COLUMNS = (*_FIRST_COLUMNS, "dispute", *_LAST_COLUMNS)

PairRow = dict[str, Any]  # a pair's id, post and possessee, as columns of a sheet or of a pairs table


class SheetRow(NamedTuple):
    """A row of a sheet that has at least one label."""

    place: str
    pair_id: str
    labels: PairLabels


def pair_rows(pairs: Pairs) -> list[PairRow]:
    rows = []
    for row, (post_hash, span) in enumerate(zip(_post_hashes(pairs.table), pairs.spans, strict=True)):
        rows.append(_pair_row(f"{post_hash}_{span.start}_{span.end}", pairs.table, row, span))
    return rows


def write_sheet(rows: list[PairRow], out: StrPath, columns: Sequence[str]) -> None:
    """Write exactly these columns, in this order."""
    ordered_rows = [{name: row.get(name) for name in columns} for row in rows]
    write_rows(ordered_rows, Path(out), columns)


class SheetReader:
    """Reads sheets, and collects from the posts every pair that one of them labels."""

    def __init__(self, posts: Table) -> None:
        self._posts = posts
        self._row_of_post = {post_hash: row for row, post_hash in enumerate(_post_hashes(posts))}
        self.pairs: dict[str, PairRow] = {}  # by pair_id, without labels
        self.places: dict[str, str] = {}  # by pair_id, where it was last read

    def read(self, sheet: StrPath) -> dict[str, PairLabels]:
        """One sheet's labels by pair_id. A pair may have several rows, if they do not contradict each other."""
        labels_of_pair: dict[str, PairLabels] = {}
        for row in _labelled_rows(sheet):
            self.pairs[row.pair_id] = self._find_pair(row)
            self.places[row.pair_id] = row.place
            earlier = labels_of_pair.get(row.pair_id, row.labels)
            labels_of_pair[row.pair_id] = _merged_labels(earlier, row)
        return labels_of_pair

    def _find_pair(self, row: SheetRow) -> PairRow:
        parts = PAIR_ID.fullmatch(row.pair_id)
        if parts and parts["post"] in self._row_of_post:
            post_row = self._row_of_post[parts["post"]]
            text = self._posts["text"][post_row]
            start, end = int(parts["start"]), int(parts["end"])
            if start < end <= len(text):
                return _pair_row(row.pair_id, self._posts, post_row, Span(text[start:end], start))
        raise InputError(
            f"{row.place}: the pair_id {row.pair_id[:40]!r} matches no post in {self._posts.places.name}. Restore "
            "the id, or give the posts, unchanged, that the candidates were found in."
        )


def _merged_labels(earlier: PairLabels, row: SheetRow) -> PairLabels:
    for task, label in row.labels.items():
        if label and earlier[task] and label != earlier[task]:
            raise InputError(
                f"{row.place}: {task} is {label}, but an earlier row for {row.pair_id} says {earlier[task]}. "
                "Settle on one, or give each person's labels as a sheet of their own."
            )
    return checked_labels({task: row.labels[task] or earlier[task] for task in TASKS}, row.place)


def _post_hashes(posts: Table) -> list[str]:
    """A hash covers the id and the text, so that labels never land on a post that has since been edited."""
    return [f"p{number:016x}" for number in posts.row_numbers().view(np.uint64).tolist()]


def _pair_row(pair_id: str, posts: Table, row: int, span: Span) -> PairRow:
    post = {name: posts[name][row] for name in ("post_id", "text", "image") if name in posts}
    return {"pair_id": pair_id, **post, "possessee": span.text, "start": span.start}


def _labelled_rows(sheet: StrPath) -> Iterator[SheetRow]:
    try:
        raw = read_file(Path(sheet), ("pair_id", *TASKS))
    except InputError as error:
        if "--encoding" not in str(error):
            raise
        raise InputError(f"{sheet} is not UTF-8. Save it as CSV UTF-8; --encoding applies to --data alone.") from None
    if "pair_id" not in raw.columns:
        raise InputError(f"{sheet} has no pair_id column. Label a file from `pool5 candidates`.")
    tasks = [name for name in raw.columns if name in TASKS]
    for row, pair_id in enumerate(raw.columns["pair_id"]):
        place = raw.places[row]
        try:
            written = {task: cells.label(raw.columns[task][row]) for task in tasks}
        except ValueError as error:
            raise InputError(f"{place}: {error}.") from None
        if any(written.values()):
            yield SheetRow(place, str(pair_id).strip().lower(), checked_labels(written, place))
