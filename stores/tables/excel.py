"""Raw columns out of an Excel workbook."""

import warnings
import zlib
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import openpyxl
from openpyxl.utils.escape import unescape

from stores.errors import InputError
from stores.tables.columns import Wanted
from stores.tables.raw import HEADER_SEARCH_LINES, Raw, Rows


def read_workbook(path: Path, wanted: Wanted) -> Raw:
    """The one visible sheet that has the wanted columns. A formula gives the value that was saved with it."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and drop-down lists
            written = _read(path, wanted, computed=False)
            if not any(_is_formula(cell) for cells in written.columns.values() for cell in cells):
                return written
            computed = _read(path, wanted, computed=True)
    except FileNotFoundError:
        raise InputError(f"Cannot read {path}: No such file or directory.") from None
    except (OSError, EOFError, BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} as an Excel workbook ({error}). Save it again as .xlsx with no password, or as .csv."
        ) from None
    _require_values(written, computed)
    return computed


def _read(path: Path, wanted: Wanted, computed: bool) -> Raw:
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=computed)) as workbook:
        sheet, start = _find_header(path, workbook, wanted)
        cells = islice(sheet.iter_rows(values_only=True), start, None)
        rows = Rows(next(cells, ()), wanted, str(path), "row")
        for number, row in enumerate(cells, start + 2):
            if rows.is_data(row, number):
                # Excel writes a carriage return as _x000D_.
                rows.add([unescape(cell) if isinstance(cell, str) else cell for cell in row], number)
    return rows.raw()


def _find_header(path: Path, workbook: Any, wanted: Wanted) -> tuple[Any, int]:
    """The sheet, and its first row, that name the most wanted columns."""
    counts: dict[Any, Sequence[int]] = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some programs record too small a size
            counts[sheet] = [*map(wanted.count, islice(sheet.iter_rows(values_only=True), HEADER_SEARCH_LINES)), 0]
    most = max(map(max, counts.values()))
    empty_last = sorted(counts, key=lambda sheet: len(counts[sheet]) == 1)
    first, *others = (sheet for sheet in empty_last if most in counts[sheet])
    if others and most:
        raise InputError(
            f"{path} has such a table on both the sheets {first.title!r} and {others[0].title!r}. "
            "Hide or delete one of them, or save each as its own file."
        )
    return first, counts[first].index(most)


def _is_formula(cell: Any) -> bool:
    return cell.startswith("=") if isinstance(cell, str) else hasattr(cell, "ref")  # an array formula


def _require_values(written: Raw, computed: Raw) -> None:
    """A program that writes a text such as `=)` to a workbook makes it a formula with no value."""
    for column, cells in written.columns.items():
        values = dict(zip(computed.places.numbers.tolist(), computed.columns[column], strict=True))
        formulas = [row for row, cell in enumerate(cells) if _is_formula(cell)]
        # A formula that gives "" has no value either, but then others in its column have one.
        if formulas and all(values.get(written.places.numbers[row]) is None for row in formulas):
            raise InputError(
                f"{written.places[formulas[0]]}, column {column}: the cell is a formula with no value. Store it as "
                "text if it is text; if not, open the workbook in a spreadsheet and save it, or paste the values."
            )
