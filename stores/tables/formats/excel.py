"""Reads a table from an Excel workbook."""

import warnings
import zlib
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import openpyxl
from openpyxl.utils.escape import unescape

from stores.errors import InputError
from stores.tables.columns import WantedColumns
from stores.tables.formats.rows import HEADER_SEARCH_LINES, RowCollector
from stores.tables.raw import RawTable

# openpyxl has no error class of its own for a damaged file.
_DAMAGE_ERRORS = (OSError, EOFError, BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)


class _Header(NamedTuple):
    """The row of a sheet that names the most wanted columns."""

    sheet: Any
    rows_above: int
    named: int  # how many of the wanted columns it names


def read_workbook(path: Path, wanted: WantedColumns) -> RawTable:
    """Read the one visible sheet that has the wanted columns. A formula gives the value that was saved with it."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and drop-down lists
            with_formulas = _read(path, wanted, saved_values=False)
            if not any(_formula_rows(cells) for cells in with_formulas.columns.values()):
                return with_formulas
            with_values = _read(path, wanted, saved_values=True)
    except FileNotFoundError:
        raise InputError(f"Cannot read {path}: No such file or directory.") from None
    except _DAMAGE_ERRORS as error:
        raise InputError(
            f"Cannot read {path} as an Excel workbook ({error}). Save it again as .xlsx with no password, or as .csv."
        ) from None
    _require_saved_values(with_formulas, with_values)
    return with_values


def _read(path: Path, wanted: WantedColumns, saved_values: bool) -> RawTable:
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=saved_values)) as workbook:
        header = _find_header(path, workbook, wanted)
        sheet_rows = islice(header.sheet.iter_rows(values_only=True), header.rows_above, None)
        rows = RowCollector(next(sheet_rows, ()), wanted, str(path), "row")
        header_number = header.rows_above + 1
        for number, row in enumerate(sheet_rows, header_number + 1):
            if rows.skip(row, number):
                continue
            # Excel writes a carriage return as _x000D_, and leaves out the empty cells at the end of a row.
            cells = [unescape(cell) if isinstance(cell, str) else cell for cell in row]
            cells += [None] * (rows.width - len(cells))
            rows.add(cells, number)
    return rows.table()


def _find_header(path: Path, workbook: Any, wanted: WantedColumns) -> _Header:
    sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    headers = []
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs record too small a size
        top_rows = islice(sheet.iter_rows(values_only=True), HEADER_SEARCH_LINES)
        counts = [wanted.count_named(row) for row in top_rows]
        if counts:
            headers.append(_Header(sheet, rows_above=counts.index(max(counts)), named=max(counts)))
    if not headers:  # every sheet is empty
        return _Header(sheets[0], rows_above=0, named=0)
    most_named = max(header.named for header in headers)
    best, *ties = (header for header in headers if header.named == most_named)
    if ties and most_named:
        raise InputError(
            f"{path} has such a table on both the sheets {best.sheet.title!r} and {ties[0].sheet.title!r}. "
            "Hide or delete one of them, or save each as its own file."
        )
    return best


def _formula_rows(cells: list[Any]) -> list[int]:
    return [row for row, cell in enumerate(cells) if _is_formula(cell)]


def _is_formula(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.startswith("=")
    return hasattr(cell, "ref")  # an array formula


def _require_saved_values(with_formulas: RawTable, with_values: RawTable) -> None:
    """A program that writes a text such as `=)` to a workbook makes it a formula with no value."""
    for column, cells in with_formulas.columns.items():
        formula_rows = _formula_rows(cells)
        value_by_number = dict(zip(with_values.places.numbers.tolist(), with_values.columns[column], strict=True))
        values = [value_by_number.get(with_formulas.places.numbers[row]) for row in formula_rows]
        # A formula that gives "" has no value either, but then others in its column have one.
        if values and all(value is None for value in values):
            raise InputError(
                f"{with_formulas.places[formula_rows[0]]}, column {column}: the cell is a formula with no value. Store "
                "it as text if it is text; if not, open the workbook in a spreadsheet and save it, or paste the values."
            )
