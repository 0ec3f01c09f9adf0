"""Raw columns out of CSV and TSV text, as people really save it."""

import csv
import io
import re
from itertools import chain, islice
from typing import Literal, TextIO

from stores.errors import InputError
from stores.tables.columns import Wanted
from stores.tables.raw import HEADER_SEARCH_LINES, MAX_CELL_CHARACTERS, Raw, Rows
from stores.tables.table import Places

SEPARATORS = ",\t;|"
HIDDEN_RETURN = "\udc0d"  # half a surrogate pair, which no decoded text holds


class _BackslashEscapes(InputError):
    """The file escapes its quotes with a backslash."""


def read_delimited(file: TextIO, wanted: Wanted, name: str) -> Raw:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    top = list(islice(file, HEADER_SEARCH_LINES))
    if not top:
        return Raw({}, Places(name, "line", []), [], [])
    start, separator = _find_header(top, wanted)
    lines = list(chain(top[start:], file))
    if not _rows_end_in_returns(lines) and any(line[-1] == "\r" for line in lines):
        lines = _hide_lone_returns(lines)
        raw = _read_lines(name, lines, start, separator, wanted)
        raw.columns = {key: [cell.replace(HIDDEN_RETURN, "\r") for cell in raw.columns[key]] for key in raw.columns}
        return raw
    return _read_lines(name, lines, start, separator, wanted)


def _find_header(lines: list[str], wanted: Wanted) -> tuple[int, str]:
    """The line, and the separator, that give the most column names we know."""

    def score(choice: tuple[int, str]) -> tuple[int, int, int]:
        cells = lines[choice[0]].split(choice[1])
        return wanted.count(cells), -choice[0], len(cells)

    best = max(((i, mark) for i in range(len(lines)) for mark in SEPARATORS), key=score)
    # In joined files a later header can name more, and the rows above it must not pass for a title.
    width = len(lines[best[0]].split(best[1]))
    for i in range(best[0]):
        count, _, cells = max(score((i, mark)) for mark in SEPARATORS)
        if count >= 2 and 2 * count >= min(cells, width):
            return max(((i, mark) for mark in SEPARATORS), key=score)
    return best


def _rows_end_in_returns(lines: list[str]) -> bool:
    """As on an old Mac. Elsewhere a carriage return with no line feed is part of a text."""
    return lines[0].endswith("\r") and lines[1:2] != ["\r\n"]


def _hide_lone_returns(lines: list[str]) -> list[str]:
    """The csv module would end a row at each."""
    text = re.sub(r"\r+(\n|\Z)?", _hidden, "".join(lines))
    return list(io.StringIO(text, newline="\n"))


def _hidden(returns: re.Match[str]) -> str:
    return HIDDEN_RETURN * len(returns[0]) if returns[1] is None else returns[0]


def _read_lines(name: str, lines: list[str], start: int, separator: str, wanted: Wanted) -> Raw:
    try:
        raw, spans = _split_lines(name, lines, start, separator, csv.QUOTE_MINIMAL, wanted)
    except InputError as error:
        if separator != "\t" or isinstance(error, _BackslashEscapes):
            raise
        # Spreadsheets quote their TSV, but in the standard form a quote is an ordinary character.
        return _split_lines(name, lines, start, separator, csv.QUOTE_NONE, wanted)[0]
    # Two stray quotes pass for one quoted cell. A real one rarely leaves a full row on its first and last line.
    widths = {lines[line - start - 1].count(separator) + 1 for span in spans for line in span}
    if separator in "\t|" and len(raw.header) > 1 and widths == {len(raw.header)}:
        raise InputError(
            f"{name}, line {spans[0][0]}: a quote opens here and closes on line {spans[0][1]}, yet both lines are "
            "full rows, so this may be one quoted text or several rows with stray quotes. Put double quotes around "
            "each text that starts with one and double those inside it, or save the table as .csv or .jsonl."
        )
    return raw


def _split_lines(
    name: str, lines: list[str], start: int, separator: str, quoting: Literal[0, 3], wanted: Wanted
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
    spans, line = [], start + 1
    try:
        rows = Rows(next(reader), wanted, name, "line")
        line = start + reader.line_num + 1
        for row in reader:
            if rows.is_data(row, line):
                if len(row) < rows.width or any(map(str.strip, row[len(rows.header) :])):
                    raise csv.Error(f"{len(row)} cells under a header of {len(rows.header)}")
                rows.add(row, line)
                if line < start + reader.line_num:
                    spans.append((line, start + reader.line_num))
            line = start + reader.line_num + 1
    except csv.Error as error:
        written = "".join(lines[line - start - 1 : reader.line_num])
        raise _fault(f"{name}, line {line}: {error}.", written, separator, wanted) from None
    return rows.raw(), spans


def _fault(message: str, row: str, separator: str, wanted: Wanted) -> InputError:
    """The message with the cause that the row's own text points to."""
    if re.search(rf'\\["\r\n{separator}]', row):
        return _BackslashEscapes(
            f"{message} The row has backslash escapes, as Spark and MySQL write by default. Export it with quotes "
            """doubled instead (in Spark, .option("escape", '"')), or as Parquet or JSON Lines."""
        )
    if wanted.count(re.split(f"[{SEPARATORS}]", row)) >= 2:
        return InputError(
            f"{message} A second header seems to be in this line. Give the joined files the same separator and "
            "end each with a line break, or import each by itself."
        )
    return InputError(
        f"{message} Give every row one cell for each column, put double quotes around text that holds "
        f"{separator!r} or a line break, and double any quote inside it."
    )
