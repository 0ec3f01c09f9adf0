"""Reads JSON Lines, and JSON files that hold arrays of objects or indented objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stores.errors import InputError
from stores.tables.columns import WantedColumns
from stores.tables.formats.text import CUT_OFF_REMEDY, open_text
from stores.tables.raw import BYTE_ORDER_MARK, RawTable, from_records

TWITTER_ARCHIVE_STARTS = ("window.YTD.", "Grailbird.data.")
_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")
_UNFINISHED_TOKEN = re.compile(r"[\\\w.+-]{0,6}")  # such as `fals`, `1.` or `\u00`


def read_json_lines(path: Path, wanted: WantedColumns, encoding: str | None) -> RawTable:
    return from_records(json_records(path, encoding), wanted, str(path), "line")


def json_records(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value. Values that span several lines are numbered in order."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            text = line.lstrip(BYTE_ORDER_MARK).strip()
            if text.startswith(TWITTER_ARCHIVE_STARTS):
                raise twitter_archive_error(path)
            values_span_lines = text.startswith("[") or text == "{"
            rest_of_file = file.read() if values_span_lines else ""
            try:
                if values_span_lines:
                    yield from enumerate(_json_values(line + rest_of_file), number)
                elif text:
                    yield number, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                is_last_line = not any(map(str.strip, file))
                raise _invalid_json_error(path, number, error, is_last_line) from None


def twitter_archive_error(path: Path) -> InputError:
    return InputError(
        f"{path} is part of a Twitter account archive, which pool5 does not read, as its tweets do not name their "
        "author. Write them as a table with post_id, author and text, or give JSON Lines from the API."
    )


def _json_values(text: str) -> Iterator[Any]:
    """Yield the values that follow one another in the text. An array yields its items."""
    end = 0
    while found := _VALUE_START.search(text, end):
        value, end = _DECODER.raw_decode(text, found.start())
        if isinstance(value, list):
            yield from value
        else:
            yield value


def _invalid_json_error(path: Path, number: int, error: Exception, is_last_line: bool) -> InputError:
    cause = str(error)
    remedy = "Write one complete JSON object on each line."
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg
        number += error.lineno - 1
        unread = error.doc[error.pos :].strip()
        is_cut_off = cause.startswith("Unterminated") or _UNFINISHED_TOKEN.fullmatch(unread)
        if is_cut_off and is_last_line:
            remedy = f"The file is cut off here. {CUT_OFF_REMEDY}"
        elif is_cut_off:
            remedy = "The line is cut off. Mend or delete it."
    return InputError(f"{path}, line {number}: not valid JSON ({cause}). {remedy}")
