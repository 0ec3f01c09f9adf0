"""Reads CSV and TSV files. It finds the separator and the header, which may be below a title."""

import csv
import io
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from stores.errors import InputError
from stores.tables.columns import WantedColumns
from stores.tables.formats.rows import FEWEST_HEADER_NAMES, HEADER_SEARCH_LINES, RowCollector
from stores.tables.formats.text import open_text
from stores.tables.places import Places
from stores.tables.raw import MAX_CELL_CHARACTERS, RawTable

SEPARATORS = ",\t;|"
RETURN_PLACEHOLDER = "\udc0d"  # half a surrogate pair, which no decoded text holds
_RETURNS = re.compile(r"\r+(?P<line_end>\n|\Z)?")


class _Header(NamedTuple):
    """A line that may be the header, when it is split at one of the separators."""

    lines_above: int
    separator: str
    named: int  # how many of the wanted columns it names
    width: int  # in cells


class _LineSpan(NamedTuple):
    """The numbers of the first and last line of a row."""

    first: int
    last: int


class _BackslashEscapesError(InputError):
    """The file escapes its quotes with a backslash."""


def read_delimited(path: Path, wanted: WantedColumns, encoding: str | None) -> RawTable:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with open_text(path, encoding) as file:
        lines = file.readlines()
    if not lines:
        return RawTable({}, Places(str(path), "line", []), header=[], ignored=[])
    header = _find_header(lines[:HEADER_SEARCH_LINES], wanted)
    del lines[: header.lines_above]
    text = _DelimitedText(str(path), lines, header.lines_above, header.separator, wanted)
    if not _has_returns_within_rows(lines):
        return text.read()
    # The csv module would end a row at each of these returns.
    raw = replace(text, lines=_with_return_placeholders(lines)).read()
    for name, cells in raw.columns.items():
        raw.columns[name] = [cell.replace(RETURN_PLACEHOLDER, "\r") for cell in cells]
    return raw


def _find_header(lines: list[str], wanted: WantedColumns) -> _Header:
    """The first of the lines that name the most wanted columns."""
    candidates = [_as_header(line, lines_above, wanted) for lines_above, line in enumerate(lines)]
    best = max(candidates, key=lambda header: header.named)
    # In joined files a later header can name more, and the rows above it must not pass for a title.
    for earlier in candidates[: best.lines_above]:
        names_half_its_cells = 2 * earlier.named >= min(earlier.width, best.width)
        if earlier.named >= FEWEST_HEADER_NAMES and names_half_its_cells:
            return earlier
    return best


def _as_header(line: str, lines_above: int, wanted: WantedColumns) -> _Header:
    """The line, with the separator that gives the most column names, or failing that the most cells."""
    choices = []
    for separator in SEPARATORS:
        cells = line.split(separator)
        choices.append(_Header(lines_above, separator, wanted.count_named(cells), len(cells)))
    return max(choices, key=lambda header: (header.named, header.width))


def _has_returns_within_rows(lines: list[str]) -> bool:
    """A carriage return with no line feed is part of a text, unless the header ends in one too, as on an old Mac."""
    rows_end_in_returns = lines[0].endswith("\r") and lines[1:2] != ["\r\n"]
    return not rows_end_in_returns and any(line[-1] == "\r" for line in lines)


def _with_return_placeholders(lines: list[str]) -> list[str]:
    def replacement(returns: re.Match[str]) -> str:
        if returns["line_end"] is not None:
            return returns[0]
        return RETURN_PLACEHOLDER * len(returns[0])

    text = _RETURNS.sub(replacement, "".join(lines))
    return list(io.StringIO(text, newline="\n"))


@dataclass
class _DelimitedText:
    """Splits a file's lines into cells, once its header and separator are known."""

    name: str
    lines: list[str]  # from the header on
    lines_above: int  # the header
    separator: str
    wanted: WantedColumns

    def read(self) -> RawTable:
        try:
            raw, multiline_rows = self._split(csv.QUOTE_MINIMAL)
        except InputError as error:
            if self.separator != "\t" or isinstance(error, _BackslashEscapesError):
                raise
            # Spreadsheets quote their TSV, but in the standard form a quote is an ordinary character.
            raw, multiline_rows = self._split(csv.QUOTE_NONE)
        if self.separator in "\t|" and len(raw.header) > 1:
            self._refuse_stray_quotes(multiline_rows, len(raw.header))
        return raw

    def _split(self, quoting: Literal[0, 3]) -> tuple[RawTable, list[_LineSpan]]:
        """The table, and the lines of each row that takes several."""
        # Spaces after a separator are dropped only if the header has them too, as they count in character offsets.
        is_spaced = self.lines[0].count(self.separator + " ") == self.lines[0].count(self.separator)
        reader = csv.reader(
            self.lines, delimiter=self.separator, quoting=quoting, strict=True, skipinitialspace=is_spaced
        )
        multiline_rows = []
        first_line = self.lines_above + 1  # of the row that is being read
        try:
            rows = RowCollector(next(reader), self.wanted, self.name, "line")
            first_line = self.lines_above + reader.line_num + 1
            for row in reader:
                last_line = self.lines_above + reader.line_num
                if not rows.skip(row, first_line):
                    if len(row) != rows.width:
                        _require_fit_to_header(row, rows)
                    rows.add(row, first_line)
                    if last_line > first_line:
                        multiline_rows.append(_LineSpan(first_line, last_line))
                first_line = last_line + 1
        except csv.Error as error:
            raise self._bad_row_error(_LineSpan(first_line, self.lines_above + reader.line_num), error) from None
        return rows.table(), multiline_rows

    def _line(self, number: int) -> str:
        return self.lines[number - self.lines_above - 1]

    def _refuse_stray_quotes(self, multiline_rows: list[_LineSpan], width: int) -> None:
        """Two stray quotes pass for one quoted cell. A real one rarely leaves a full row on its first and last line."""
        line_widths = {self._line(number).count(self.separator) + 1 for span in multiline_rows for number in span}
        if line_widths == {width}:
            span = multiline_rows[0]
            raise InputError(
                f"{self.name}, line {span.first}: a quote opens here and closes on line {span.last}, yet both lines "
                "are full rows, so this may be one quoted text or several rows with stray quotes. Put double quotes "
                "around each text that starts with one and double those inside it, or save the table as .csv or .jsonl."
            )

    def _bad_row_error(self, span: _LineSpan, error: csv.Error) -> InputError:
        """The error, with the cause that the row's own text points to."""
        message = f"{self.name}, line {span.first}: {error}."
        row = "".join(self._line(number) for number in range(span.first, span.last + 1))
        if re.search(rf'\\["\r\n{self.separator}]', row):
            return _BackslashEscapesError(
                f"{message} The row has backslash escapes, as Spark and MySQL write by default. Export it with quotes "
                """doubled instead (in Spark, .option("escape", '"')), or as Parquet or JSON Lines."""
            )
        if self.wanted.count_named(re.split(f"[{SEPARATORS}]", row)) >= FEWEST_HEADER_NAMES:
            return InputError(
                f"{message} A second header seems to be in this line. Give the joined files the same separator and "
                "end each with a line break, or import each by itself."
            )
        return InputError(
            f"{message} Give every row one cell for each column, put double quotes around text that holds "
            f"{self.separator!r} or a line break, and double any quote inside it."
        )


def _require_fit_to_header(row: list[str], rows: RowCollector) -> None:
    """A row needs a cell for each named column, and may have only empty cells past the end of the header."""
    extra_cells = row[len(rows.header) :]
    if len(row) < rows.width or any(map(str.strip, extra_cells)):
        raise csv.Error(f"{len(row)} cells under a header of {len(rows.header)}")
