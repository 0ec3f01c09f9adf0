"""Times in the spellings that exports use. Day and month are never guessed."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from dateutil import parser

from stores.tables.cells import SCIENTIFIC, is_empty

YEAR_LAST = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})\b")
TWITTER = re.compile(r"\w{3} \w{3} \d\d \d\d:\d\d:\d\d [+-]\d{4} \d{4}")
NUMBER = re.compile(r"\d+(\.\d+)?")
SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
REMEDY = "Write times as 2024-01-31 or 2024-01-31T14:30:00Z"


def time_parser(column: Sequence[Any]) -> Callable[[Any], datetime | None]:
    """A parser for this column's cells. The whole column settles whether the day comes first."""
    dates = [m for cell in column if isinstance(cell, str) and (m := YEAR_LAST.match(cell.strip()))]
    day_first = any(int(m[1]) > 12 or m[2] == "." for m in dates)
    month_first = any(int(m[3]) > 12 for m in dates)
    order = day_first if day_first != month_first else None

    def parse(cell: Any) -> datetime | None:
        if is_empty(cell):
            return None
        moment = cell if isinstance(cell, datetime) else _parse(cell, order)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    return parse


def _parse(cell: Any, day_first: bool | None) -> datetime:
    if isinstance(cell, date):
        return datetime(cell.year, cell.month, cell.day)
    value = str(cell).strip()
    year_last = YEAR_LAST.match(value)
    if year_last and day_first is None:
        raise ValueError(f"{value[:80]!r} may have the day or the month first. {REMEDY}")
    try:
        if SCIENTIFIC.fullmatch(value) or len(value) > 80:
            raise ValueError
        if NUMBER.fullmatch(value) and len(value) != 8:  # eight digits are 20240131
            return _from_number(float(value))
        if TWITTER.fullmatch(value):
            return parsedate_to_datetime(value)
        try:
            return datetime.fromisoformat(value)
        except ValueError:
            return _from_words(value, bool(year_last and day_first))
    except (ValueError, OverflowError):
        raise ValueError(f"{value[:80]!r} is not a time that pool5 can read. {REMEDY}") from None


def _from_number(number: float) -> datetime:
    if 20_000 < number < 80_000:  # a spreadsheet's count of days, 1954 to 2119
        return SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e8 < number / per_second < 1e10:
            return datetime.fromtimestamp(number / per_second, UTC)
    raise ValueError


def _from_words(value: str, day_first: bool) -> datetime:
    def zone(name: str | None, seconds: int | None) -> int | None:
        if name and seconds is None:  # CST is three different zones
            raise ValueError
        return seconds

    # dateutil reads GMT+2 the POSIX way, as two hours behind, and fills gaps from its default.
    value = re.sub(r"(GMT|UTC)(?=[+-])", "", value)
    first, second = (
        parser.parse(value, default=default, dayfirst=day_first, tzinfos=zone)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
    )
    if first != second:
        raise ValueError
    return first
