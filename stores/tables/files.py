"""Raw columns out of CSV, TSV, JSON Lines and Parquet files, as people really save them."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import InputError
from stores.tables.table import Places

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50
MAX_CELL_CHARACTERS = 1_000_000


@dataclass
class Raw:
    """The wanted columns that a file has, unchecked."""

    columns: dict[str, list[Any]]
    places: Places
    header: list[str]  # every column of the file, as spelled there


def read_file(path: Path | str, wanted: Collection[str]) -> Raw:
    """Read the `wanted` columns, matching their names whatever the case and spacing."""
    path = Path(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, wanted)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return from_records(json_records(path), wanted, str(path), "line")
    if suffix in (".csv", ".tsv", ".tab", ".txt"):
        return _read_delimited(path, wanted)
    raise InputError(f"{path} is not a kind of table that pool5 reads. Save it as .csv, .tsv, .jsonl or .parquet.")


def from_records(
    records: Iterable[tuple[int, Mapping[str, Any]]], wanted: Collection[str], name: str, unit: str
) -> Raw:
    """Columns from numbered mappings. A key that a record lacks is an empty cell."""
    columns: dict[str, list[Any]] = {}
    numbers: list[int] = []
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    for number, record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, {unit} {number}: expected an object with named fields.")
        keys = tuple(record)
        if keys not in layouts:
            layouts[keys] = {column: keys[i] for column, i in _locate(keys, wanted, name).items()}
            for column in layouts[keys]:
                columns.setdefault(column, [None] * len(numbers))
        layout = layouts[keys]
        for column, values in columns.items():
            values.append(record[layout[column]] if column in layout else None)
        numbers.append(number)
    header = list(dict.fromkeys(str(key) for keys in layouts for key in keys))
    return Raw(columns, Places(name, unit, numbers), header)


def from_arrow(arrow: pa.Table, wanted: Collection[str], name: str) -> Raw:
    columns = {}
    for column, position in _locate(arrow.column_names, wanted, name).items():
        values = arrow.column(position)
        if pa.types.is_timestamp(values.type):  # nanoseconds have no Python form
            values = values.cast(pa.timestamp("us"), safe=False)
        columns[column] = values.to_pylist()
    return Raw(columns, Places(name, "row", np.arange(1, len(arrow) + 1)), arrow.column_names)


def json_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's value with its line number. A file that is one JSON array gives its items."""
    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            is_array = line.lstrip().startswith("[")
            try:
                value = json.loads(line + file.read() if is_array else line, strict=False)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', error)}). "
                    "Write one complete JSON object on each line."
                ) from None
            yield from enumerate(value, number) if is_array else [(number, value)]


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}.") from None


def _read_parquet(path: Path, wanted: Collection[str]) -> Raw:
    try:
        header = pq.ParquetDataset(path).schema.names
        used = [header[i] for i in _locate(header, wanted, str(path)).values()]
        raw = from_arrow(pq.read_table(path, columns=used), wanted, str(path))
    except FileNotFoundError:
        raise InputError(f"Cannot read {path}: No such file or directory.") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    raw.header = header
    return raw


def _read_delimited(path: Path, wanted: Collection[str]) -> Raw:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with _open_text(path) as file:
        top = list(islice(file, HEADER_SEARCH_LINES))
        if not top:
            return Raw({}, Places(str(path), "line", []), [])
        start, separator = _find_header(top, wanted)
        lines = list(chain(top[start:], file))
    try:
        raw, spans = _split_lines(path, lines, start, separator, csv.QUOTE_MINIMAL, wanted)
    except InputError:
        if separator != "\t":
            raise
        # Spreadsheets quote their TSV, but in the standard form a quote is an ordinary character.
        return _split_lines(path, lines, start, separator, csv.QUOTE_NONE, wanted)[0]
    # Two stray quotes pass for one quoted cell. A real one rarely leaves a full row on its first and last line.
    widths = {lines[line - start - 1].count(separator) + 1 for span in spans for line in span}
    if separator in "\t|" and len(raw.header) > 1 and widths == {len(raw.header)}:
        raise InputError(
            f"{path}, line {spans[0][0]}: a quote opens here and closes on line {spans[0][1]}, yet both lines are "
            "full rows, so this may be one quoted text or several rows with stray quotes. Put double quotes around "
            "each text that starts with one and double those inside it, or save the table as .csv or .jsonl."
        )
    return raw


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """The first line, and the separator, that give the most column names we know."""
    known = {_plain(name) for name in wanted}

    def score(choice: tuple[int, str]) -> tuple[int, int, int]:
        cells = lines[choice[0]].split(choice[1])
        return len(known & {_plain(cell) for cell in cells}), -choice[0], len(cells)

    return max(((i, mark) for i in range(len(lines)) for mark in SEPARATORS), key=score)


def _split_lines(
    path: Path, lines: list[str], start: int, separator: str, quoting: Any, wanted: Collection[str]
) -> tuple[Raw, list[tuple[int, int]]]:
    """The columns, and the first and last line of each row that takes several."""
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=quoting,
        strict=True,
        # Only where the header is spaced too, as leading spaces count in character offsets.
        skipinitialspace=lines[0].count(separator + " ") == lines[0].count(separator),
    )
    rows, numbers, spans, line = [], [], [], start + 1
    try:
        header = next(reader)
        width = max((i + 1 for i, cell in enumerate(header) if cell.strip()), default=0)
        line = start + reader.line_num + 1
        for row in reader:
            if row != header and any(map(str.strip, row)):
                if len(row) < width or any(map(str.strip, row[len(header) :])):
                    raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
                rows.append(row)
                numbers.append(line)
                if line < start + reader.line_num:
                    spans.append((line, start + reader.line_num))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Give every row one cell for each column, put double "
            f"quotes around text that holds {separator!r} or a line break, and double any quote "
            "inside it."
        ) from None
    positions = _locate(header, wanted, str(path))
    columns = {name: [row[i] for row in rows] for name, i in positions.items()}
    return Raw(columns, Places(str(path), "line", numbers), header), spans


def _locate(header: Sequence[str], wanted: Collection[str], source: str) -> dict[str, int]:
    names = {_plain(name): name for name in wanted}
    positions: dict[str, int] = {}
    for position, cell in enumerate(header):
        if (name := names.get(_plain(str(cell)))) is None:
            continue
        if name in positions:
            raise InputError(f"{source} has two columns named {name}. Rename or delete one.")
        positions[name] = position
    return positions


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
