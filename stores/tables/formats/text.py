"""Opens a text file, which may be gzipped. This is the one place where a table's bytes become text."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from stores.errors import InputError

CUT_OFF_REMEDY = "Fetch the file again, or delete its unfinished last line."


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open the file with its line ends unchanged. An error while it is read becomes an InputError."""
    _require_text_encoding(encoding)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        if getattr(error, "reason", "") in ("unexpected end of data", "truncated data"):
            raise InputError(f"{path} is cut off in the middle of a character. {CUT_OFF_REMEDY}") from None
        raise InputError(
            f'{path} is not {encoding or "UTF-8"} text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet), or name its '
            "encoding: --encoding utf-16 for the UTF-16 that PowerShell's > writes, --encoding cp1252 for a CSV from "
            "a Western Excel."
        ) from None
    except EOFError:
        raise InputError(f"{path} is cut off. Fetch it again, or unpack it and delete its last line.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}.") from None


def _require_text_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"There is no encoding named {encoding!r}. Give one such as cp1252 or utf-16.") from None
