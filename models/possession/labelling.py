"""Candidate pairs out to a spreadsheet, and only their labels back."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from models.possession.finder import Finder, FinderConfig, Span
from models.possession.labels import ONLY_IF_POSSESSED, TASKS, PairLabels, checked_labels
from models.possession.pairs import find_pairs, labelled_pairs
from models.possession.summary import LabelSummary, agreements, distribution
from stores.errors import InputError
from stores.files import StrPath
from stores.tables import ColumnMapping, Table, TableSource, cells, read_table, write_rows
from stores.tables.files import read_file

# The post's digest, then the possessee's start and end: labels join back with no finder or state.
PAIR_ID = re.compile(r"(p[0-9a-f]{16})_(\d{1,7})_(\d{1,7})")
SHEET_COLUMNS = ("pair_id", "possessee", "text", "image", *TASKS, "post_id", "start")
DISPUTE = "dispute"  # a further column of the sheet of disputes


def write_candidates(
    data: TableSource,
    out: StrPath,
    roots: Sequence[str] = (),
    *,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> int:
    """Write the pairs found in the posts, with empty labels. Returns how many there are."""
    _refuse_to_replace(out)
    finder = Finder(FinderConfig(roots=tuple(roots)) if roots else None)
    pairs = find_pairs(read_table("pairs", data, columns=columns, encoding=encoding), finder)
    rows = [
        _pair(pairs.table, row, span) | {"pair_id": f"{digest}_{span.start}_{span.end}"}
        for row, (digest, span) in enumerate(zip(_digests(pairs.table), pairs.spans, strict=True))
    ]
    _write_sheet(rows, out, SHEET_COLUMNS)
    return len(rows)


def join_labels(
    sheets: Sequence[StrPath],
    data: TableSource,
    out: StrPath | None = None,
    *,
    disputes: StrPath | None = None,
    settled: StrPath | None = None,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> LabelSummary:
    """Write a pairs table to `out`: labels from the sheets, all else from the posts.

    A label on which sheets disagree is left empty, and `disputes` is a sheet to write those pairs to.
    The labels in the sheet `settled` overrule the others, and do not count towards agreement.
    """
    _check_outputs(out, disputes)
    if not sheets:
        if out or disputes or settled:
            raise InputError("Name the sheets that hold the labels: `pool5 labels SHEET... --data POSTS`.")
        return _summary_of_table(read_table("pairs", data, columns=columns, encoding=encoding))
    reader = SheetReader(read_table("pairs", data, columns=columns, encoding=encoding))
    by_sheet = {str(sheet): reader.read(sheet) for sheet in sheets}
    rulings = reader.read(settled) if settled else {}
    if not reader.pairs:
        raise InputError(f"No row has a label yet. Fill in some of {', '.join(TASKS)}.")

    labelled, disputed = [], []
    for pair_id, pair in reader.pairs.items():
        given = {name: sheet[pair_id] for name, sheet in by_sheet.items() if pair_id in sheet}
        labels, open_tasks = _combine(list(given.values()), rulings.get(pair_id, {}), reader.places[pair_id])
        if any(labels.values()):
            labelled.append(pair | labels)
        if open_tasks:
            disputed.append(pair | {DISPUTE: _describe_dispute(given, open_tasks)})
    if disputes:
        _write_sheet(disputed, disputes, (*SHEET_COLUMNS[:4], DISPUTE, *SHEET_COLUMNS[4:]))
    if out:
        if not labelled:
            raise InputError("The sheets agree on no label. Write the pairs with --disputes in place of --out.")
        write_rows(labelled, Path(out))
    return LabelSummary(len(labelled), distribution(labelled), agreements(by_sheet), len(disputed))


class SheetReader:
    """Reads sheets, and finds each pair that they label in the posts."""

    def __init__(self, posts: Table) -> None:
        self.posts = posts
        self.post_rows = {digest: row for row, digest in enumerate(_digests(posts))}
        self.pairs: dict[str, dict[str, Any]] = {}  # by pair_id, without labels
        self.places: dict[str, str] = {}  # where each was last read

    def read(self, sheet: StrPath) -> dict[str, PairLabels]:
        """One sheet's labels by pair_id. It may not contradict itself."""
        found: dict[str, PairLabels] = {}
        for place, pair_id, labels in _labelled_rows(sheet):
            self.pairs[pair_id] = {"pair_id": pair_id} | _pair(self.posts, *self._resolve(pair_id, place))
            self.places[pair_id] = place
            earlier = found.get(pair_id, labels)
            for task, label in labels.items():
                if label and earlier[task] not in (None, label):
                    raise InputError(
                        f"{place}: {task} is {label}, but an earlier row for {pair_id} says {earlier[task]}. "
                        "Settle on one, or give each person's labels as a sheet of their own."
                    )
            found[pair_id] = checked_labels({task: labels[task] or earlier[task] for task in TASKS}, place)
        return found

    def _resolve(self, pair_id: str, place: str) -> tuple[int, Span]:
        if (match := PAIR_ID.fullmatch(pair_id)) and match[1] in self.post_rows:
            row, start, end = self.post_rows[match[1]], int(match[2]), int(match[3])
            text = self.posts["text"][row]
            if start < end <= len(text):
                return row, Span(text[start:end], start)
        raise InputError(
            f"{place}: the pair_id {pair_id[:40]!r} matches no post in {self.posts.places.name}. Restore "
            "the id, or give the posts, unchanged, that the candidates were found in."
        )


def _combine(given: list[PairLabels], ruling: PairLabels, place: str) -> tuple[PairLabels, list[str]]:
    """One pair's labels from all sheets, and the tasks that they disagree on."""
    choices = {task: {labels[task] for labels in given if labels[task]} for task in TASKS}
    choices |= {task: {label} for task, label in ruling.items() if label}
    disputed = [task for task in TASKS if len(choices[task]) > 1]
    labels = {task: options.pop() if len(options) == 1 else None for task, options in choices.items()}
    if ruling.get("existence") in ("never", "unk"):
        disputed = [task for task in disputed if task not in ONLY_IF_POSSESSED]
        labels |= dict.fromkeys(ONLY_IF_POSSESSED)
    if "existence" in disputed:
        labels |= dict.fromkeys(ONLY_IF_POSSESSED)
    return checked_labels(labels, place), disputed


def _describe_dispute(given: dict[str, PairLabels], tasks: list[str]) -> str:
    """Such as "existence: yes (ann.csv), never (bob.csv)"."""
    parts = []
    for task in tasks:
        choices = [f"{labels[task]} ({sheet})" for sheet, labels in given.items() if labels[task]]
        parts.append(f"{task}: {', '.join(choices)}")
    return "; ".join(parts)


def _summary_of_table(pairs: Table) -> LabelSummary:
    table = labelled_pairs(pairs)[0].table
    columns = {task: table[task] for task in TASKS if task in table}
    labels = [
        checked_labels({task: column[row] for task, column in columns.items()}, table.places[row])
        for row in range(len(table))
    ]
    return LabelSummary(len(labels), distribution(labels))


def _write_sheet(rows: list[dict[str, Any]], out: StrPath, columns: Sequence[str]) -> None:
    write_rows([{name: row.get(name) for name in columns} for row in rows], Path(out), columns)


def _check_outputs(out: StrPath | None, disputes: StrPath | None) -> None:
    for path in filter(None, (out, disputes)):
        _refuse_to_replace(path)
    if out and Path(out).suffix.lower() not in (".parquet", ".jsonl"):
        raise InputError(f"Name a .parquet or .jsonl file, not {out}: a spreadsheet-safe CSV would alter the text.")
    if disputes and Path(disputes).suffix.lower() != ".csv":
        raise InputError(f"The disputes are a sheet to fill in. Name a .csv file, not {disputes}.")


def _refuse_to_replace(out: StrPath) -> None:
    if Path(out).exists():
        raise InputError(f"{out} exists and may hold labels. Delete it or name another file.")


def _digests(posts: Table) -> list[str]:
    """They cover the text too, so that labels never land on a post that has since been edited."""
    return [f"p{number:016x}" for number in posts.row_numbers().view(np.uint64).tolist()]


def _pair(posts: Table, row: int, span: Span) -> dict[str, Any]:
    post = {name: posts[name][row] for name in ("post_id", "text", "image") if name in posts}
    return post | {"possessee": span.text, "start": span.start}


def _labelled_rows(sheet: StrPath) -> Iterator[tuple[str, str, PairLabels]]:
    try:
        raw = read_file(Path(sheet), ("pair_id", *TASKS))
    except InputError as error:
        if "--encoding" not in str(error):
            raise
        raise InputError(f"{sheet} is not UTF-8. Save it as CSV UTF-8; --encoding applies to --data alone.") from None
    if "pair_id" not in raw.columns:
        raise InputError(f"{sheet} has no pair_id column. Label a file from `pool5 candidates`.")
    for row, pair_id in enumerate(raw.columns.pop("pair_id")):
        place = raw.places[row]
        try:
            written = {task: cells.label(column[row]) for task, column in raw.columns.items()}
        except ValueError as error:
            raise InputError(f"{place}: {error}.") from None
        if any(written.values()):
            yield place, str(pair_id).strip().lower(), checked_labels(written, place)
