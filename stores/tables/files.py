"""Raw columns out of a file of any format that holds a table."""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import InputError
from stores.tables.columns import Wanted, unused
from stores.tables.delimited import read_delimited
from stores.tables.raw import Raw, from_arrow, from_records

BYTE_ORDER_MARK = "\ufeff"  # each of several joined files can start with one
ARCHIVE_STARTS = ("window.YTD.", "Grailbird.data.")
ARCHIVE = (
    "is part of a Twitter account archive, which pool5 does not read, as its tweets do not name their author. "
    "Write them as a table with post_id, author and text, or give JSON Lines from the API."
)
CUT_OFF = "Fetch the file again, or delete its unfinished last line."
_JSON = json.JSONDecoder(strict=False)
_GAP = re.compile(rf"[\s{BYTE_ORDER_MARK}]*")


def read_file(path: Path | str, wanted: Wanted | Collection[str], encoding: str | None = None) -> Raw:
    """Read the `wanted` columns, matching their names whatever the case and spacing."""
    path = Path(path)
    wanted = wanted if isinstance(wanted, Wanted) else Wanted(wanted)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, wanted)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return from_records(json_records(path, encoding), wanted, str(path), "line")
    if suffix in (".csv", ".tsv", ".tab", ".txt"):
        with open_text(path, encoding) as file:
            return read_delimited(file, wanted, str(path))
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        from stores.tables.excel import read_workbook  # openpyxl is slow to import

        return read_workbook(path, wanted)
    raise InputError(
        f"{path} is not a kind of table that pool5 reads. Save it as .csv, .tsv, .xlsx, .jsonl or .parquet."
    )


def json_records(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Each line's value with its line number. A file of arrays, or of indented objects, gives those in turn."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            text = line.lstrip(BYTE_ORDER_MARK).strip()
            if text.startswith(ARCHIVE_STARTS):
                raise InputError(f"{path} {ARCHIVE}")
            rest = line + file.read() if text.startswith("[") or text == "{" else None
            try:
                if rest:
                    yield from enumerate(_json_values(rest), number)
                elif text:
                    yield number, _JSON.decode(text)
            except (ValueError, RecursionError) as error:
                raise _json_fault(path, number, error, is_last=not any(map(str.strip, file))) from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The one place where a table's bytes become text."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"There is no encoding named {encoding!r}. Give one such as cp1252 or utf-16.") from None
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        if getattr(error, "reason", "") in ("unexpected end of data", "truncated data"):
            raise InputError(f"{path} is cut off in the middle of a character. {CUT_OFF}") from None
        raise InputError(
            f'{path} is not {encoding or "UTF-8"} text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet), or name its '
            "encoding: --encoding utf-16 for the UTF-16 that PowerShell's > writes, --encoding cp1252 for a CSV from "
            "a Western Excel."
        ) from None
    except EOFError:
        raise InputError(f"{path} is cut off. Fetch it again, or unpack it and delete its last line.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}.") from None


def _json_values(text: str) -> Iterator[Any]:
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        value, end = _JSON.raw_decode(text, gap.end())
        yield from value if isinstance(value, list) else [value]


def _json_fault(path: Path, number: int, error: Exception, is_last: bool) -> InputError:
    remedy = "Write one complete JSON object on each line."
    if isinstance(error, json.JSONDecodeError):
        number += error.lineno - 1
        rest = error.doc[error.pos :].strip()
        if error.msg.startswith("Unterminated") or re.fullmatch(r"[\\\w.+-]{0,6}", rest):
            remedy = f"The file is cut off here. {CUT_OFF}" if is_last else "The line is cut off. Mend or delete it."
    return InputError(f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', error)}). {remedy}")


def _read_parquet(path: Path, wanted: Wanted) -> Raw:
    try:
        header = pq.ParquetDataset(path).schema.names
        positions = wanted.locate(header, str(path))
        used = [header[i] for i in sorted(set(positions.values()))]
        raw = from_arrow(pq.read_table(path, columns=used), wanted, str(path))
    except FileNotFoundError:
        raise InputError(f"Cannot read {path}: No such file or directory.") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    raw.header = header
    raw.ignored = unused(header, positions)
    return raw
