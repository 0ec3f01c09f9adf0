"""Writes rows as JSON Lines, Parquet or a CSV that is safe to open in a spreadsheet."""

import csv
import json
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import InputError
from stores.files import atomic_path

Rows = Sequence[Mapping[str, Any]]
FORMULA_STARTS = ("=", "+", "-", "@")


def check_output(path: Path | str, source: Path | str | None = None) -> None:
    """Refuse a name that `write_rows` could not write, before any work is spent on the rows."""
    file = Path(path)
    if file.suffix.lower() not in WRITERS or file.is_dir():
        raise InputError(f"Cannot write {path}. Name a file that ends in {', '.join(WRITERS)}.")
    if source and file.resolve() == Path(source).resolve():
        raise InputError(f"{path} is the input too, and would be overwritten. Give another --out.")


def write_rows(rows: Rows, path: Path | str, columns: Sequence[str] = ()) -> None:
    """Write in the format of the path's suffix. `columns` gives a header even with no rows."""
    check_output(path)
    path = Path(path)
    names = list(dict.fromkeys(chain(columns, *rows)))
    write = WRITERS[path.suffix.lower()]
    with atomic_path(path) as temporary:
        write(rows, names, temporary)


def _write_jsonl(rows: Rows, names: list[str], path: Path) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _write_parquet(rows: Rows, names: list[str], path: Path) -> None:
    columns = {}
    for name in names:
        columns[name] = [row.get(name) for row in rows]
    pq.write_table(pa.table(columns), path)


def _write_csv(rows: Rows, names: list[str], path: Path) -> None:
    # Without the byte-order mark, Excel reads the file in a legacy encoding.
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(names)
        for row in rows:
            writer.writerow([_csv_cell(row.get(name)) for name in names])


def _csv_cell(value: Any) -> Any:
    """Lists are joined by |. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list | tuple):
        joined = "|".join(map(str, value))
        has_text = any(isinstance(item, str) for item in value)
        return _csv_cell(joined) if has_text else joined
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS):
        return "'" + value
    return value


WRITERS = {".jsonl": _write_jsonl, ".parquet": _write_parquet, ".csv": _write_csv}
