"""Candidate pairs out to a spreadsheet, and only their labels back."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from models.possession.finder import Finder, FinderConfig, Span
from models.possession.labels import TASKS, checked_labels
from models.possession.pairs import find_pairs
from stores.errors import InputError
from stores.files import StrPath
from stores.tables import ColumnMapping, Table, TableSource, cells, read_table, write_rows
from stores.tables.files import read_file

# The post's digest, then the possessee's start and end: labels join back with no finder or state.
PAIR_ID = re.compile(r"(p[0-9a-f]{16})_(\d{1,7})_(\d{1,7})")
SHEET_COLUMNS = ("pair_id", "possessee", "text", "image", *TASKS, "post_id", "start")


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
    write_rows([{name: row.get(name) for name in SHEET_COLUMNS} for row in rows], Path(out), SHEET_COLUMNS)
    return len(rows)


def join_labels(
    sheets: Sequence[StrPath],
    data: TableSource,
    out: StrPath,
    *,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> int:
    """Write a pairs table: labels from the sheets, all else from the posts. Returns its length."""
    _refuse_to_replace(out)
    if Path(out).suffix.lower() not in (".parquet", ".jsonl"):
        raise InputError(f"Name a .parquet or .jsonl file, not {out}: a spreadsheet-safe CSV would alter the text.")
    posts = read_table("pairs", data, columns=columns, encoding=encoding)
    post_rows = {digest: row for row, digest in enumerate(_digests(posts))}
    pairs: dict[str, dict[str, Any]] = {}
    for sheet in sheets:
        for place, pair_id, labels in _labelled_rows(sheet, encoding):
            if pair_id not in pairs:
                row, span = _resolve(pair_id, posts, post_rows, place)
                pairs[pair_id] = {"pair_id": pair_id} | _pair(posts, row, span) | labels
            _merge(pairs[pair_id], labels, place)
    if not pairs:
        raise InputError(f"No row has a label yet. Fill in some of {', '.join(TASKS)}.")
    write_rows(list(pairs.values()), Path(out))
    return len(pairs)


def _refuse_to_replace(out: StrPath) -> None:
    if Path(out).exists():
        raise InputError(f"{out} exists and may hold labels. Delete it or name another file.")


def _digests(posts: Table) -> list[str]:
    """They cover the text too, so that labels never land on a post that has since been edited."""
    return [f"p{number:016x}" for number in posts.row_numbers().view(np.uint64).tolist()]


def _pair(posts: Table, row: int, span: Span) -> dict[str, Any]:
    post = {name: posts[name][row] for name in ("post_id", "text", "image") if name in posts}
    return post | {"possessee": span.text, "start": span.start}


def _labelled_rows(sheet: StrPath, encoding: str | None) -> Iterator[tuple[str, str, dict[str, str | None]]]:
    raw = read_file(Path(sheet), ("pair_id", *TASKS), encoding)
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


def _resolve(pair_id: str, posts: Table, post_rows: dict[str, int], place: str) -> tuple[int, Span]:
    if (match := PAIR_ID.fullmatch(pair_id)) and match[1] in post_rows:
        row, start, end = post_rows[match[1]], int(match[2]), int(match[3])
        if start < end <= len(posts["text"][row]):
            return row, Span(posts["text"][row][start:end], start)
    raise InputError(
        f"{place}: the pair_id {pair_id[:40]!r} matches no post in {posts.places.name}. Restore "
        "the id, or give the posts, unchanged, that the candidates were found in."
    )


def _merge(pair: dict[str, Any], labels: dict[str, str | None], place: str) -> None:
    for task, label in labels.items():
        if label and pair[task] not in (None, label):
            raise InputError(
                f"{place}: {task} is {label}, but an earlier row for {pair['pair_id']} says "
                f"{pair[task]}. Settle on one."
            )
        pair[task] = pair[task] or label
    pair |= checked_labels(pair, place)
