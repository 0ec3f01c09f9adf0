"""Reads a user's own list of labels."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from stores.errors import InputError
from stores.tables.files import read_file

MAX_LABELS = 50_000
MAX_BYTES = 50_000_000
COLUMNS = ("label", "mid", "phrase")
HOW_TO_WRITE = "Write one label on each line of a .txt file, or give a table with a `label` column."


class Entry(NamedTuple):
    """One label of a user's vocabulary."""

    label: str
    mid: str | None  # its id in Google's Knowledge Graph
    phrase: str  # what the text tower reads


def read_labels(path: Path) -> list[Entry]:
    """The labels of a list or a table, in order, each once."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a vocabulary. {HOW_TO_WRITE}")
        rows = _list_rows(path) if path.suffix.lower() in ("", ".txt") else _table_rows(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {HOW_TO_WRITE}") from None
    entries: dict[str, Entry] = {}
    for row in rows:
        label, mid, phrase = map(_cell_text, row)
        if not label:
            continue
        entry = Entry(label, mid or None, phrase or label)
        first = entries.setdefault(label.casefold(), entry)
        if (first.mid, first.phrase.casefold()) != (entry.mid, entry.phrase.casefold()):
            raise InputError(f"{path} gives {label!r} twice, with another mid or phrase. Keep one of the rows.")
    if not entries:
        raise InputError(f"{path} holds no labels. {HOW_TO_WRITE}")
    if len(entries) > MAX_LABELS:
        raise InputError(f"{path} holds {len(entries):,} labels, and the limit is {MAX_LABELS:,}. Split the file.")
    return list(entries.values())


def _cell_text(cell: Any) -> str:
    return "" if cell is None else " ".join(str(cell).split())


def _list_rows(path: Path) -> list[tuple[Any, ...]]:
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not re.match(r"#(\s|#|$)", line)]  # "#sunset" is a label
    first_cells = re.split(r"\s*[,;|\t]\s*", lines[0].casefold()) if lines else []
    if first_cells == ["labels"]:  # a heading
        return [(line, None, None) for line in lines[1:]]
    if "label" in first_cells or "labels" in first_cells:  # a table that was saved as .txt
        return _table_rows(path)
    for line in lines:
        is_one_line_list = len(lines) == 1 and re.search("[,;|]", line)
        if "\t" in line or is_one_line_list:
            raise InputError(f"{path} seems to hold several values on one line ({line[:60]!r}). {HOW_TO_WRITE}")
    return [(line, None, None) for line in lines]


def _table_rows(path: Path) -> list[tuple[Any, ...]]:
    raw = read_file(path, COLUMNS)
    if "label" not in raw.columns:
        raise InputError(f"{path} has no column named label. {HOW_TO_WRITE}")
    blank = [None] * len(raw.columns["label"])
    return list(zip(*(raw.columns.get(name, blank) for name in COLUMNS), strict=True))
