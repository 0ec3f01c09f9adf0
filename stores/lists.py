"""Reads a text file with one name on each line, as editors and spreadsheets save it."""

import re
import sys
from pathlib import Path

from stores.errors import InputError
from stores.files import StrPath
from stores.tables.binding import WINDOWS_SEPARATOR

_HEADER = re.compile(r"(content[ _]?)?hash(es)?|(image|file)[ _]?(s|paths?|names?)?|paths?|names?", re.IGNORECASE)
_COMMENT = re.compile(r"#(\s|$)")
_PADDING = " \t\r\xa0\ufeff\u200b,;"  # with the empty cells that a spreadsheet adds


def read_list(file: StrPath, what: str = "image") -> list[str]:
    """The names in a file, or on standard input for "-". Blank lines, comments and a column's heading are skipped."""
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror}. Give a text file with one {what} on each line."
        ) from None
    if b"\0" in data:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8, with one {what} on each line.")
    lines = [line.decode("utf-8", "surrogateescape").strip(_PADDING) for line in data.splitlines()]
    names = [_unquoted(line) for line in lines if not _COMMENT.match(line)]
    names = [WINDOWS_SEPARATOR.sub("/", name) for name in names if name.strip(_PADDING + '"')]
    has_heading = bool(names) and what == "image" and _HEADER.fullmatch(names[0])
    return names[1:] if has_heading else names


def _unquoted(line: str) -> str:
    if len(line) > 1 and line[0] + line[-1] in ('""', "''", "“”"):
        return line[1:-1].replace('""', '"')
    return line
