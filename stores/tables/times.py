"""Times in the spellings that exports use. The order of day, month and year is never guessed."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from dateutil import parser

from stores.tables.cells import SCIENTIFIC, is_empty

# Three numbers that do not start with a full year, perhaps after a weekday or a time of day.
SHORT_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?(?:\d+:[\d:]+(?: ?[ap]m)?\W+)?"
    r"(\d{1,2}([/.-] ?| )\d{1,2}\2(?:\d{4}|\d{1,2}))(?!\d)",
    re.IGNORECASE,
)
ORDERS = {"day": ("%d %m %Y", "%d %m %y"), "month": ("%m %d %Y", "%m %d %y"), "year": ("%y %m %d",)}
TWITTER = re.compile(r"\w{3} \w{3} \d\d \d\d:\d\d:\d\d [+-]\d{4} \d{4}")
CLOCK = re.compile(r"\d+:[\d:.]+")
MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
NUMBER = re.compile(r"\d+(\.\d+)?")
SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
REMEDY = "Write times as 2024-01-31 or 2024-01-31T14:30:00Z"


def time_parser(column: Sequence[Any]) -> Callable[[Any], datetime | None]:
    """A parser for this column's cells. The whole column settles whether the day, month or year comes first."""
    written = {found[1] for cell in column if isinstance(cell, str) and (found := SHORT_DATE.match(cell.strip()))}
    readings = {text: _readings(text) for text in written}
    orders = [order for order in ORDERS if all(order in days for days in readings.values() if days)]

    def parse(cell: Any) -> datetime | None:
        if is_empty(cell):
            return None
        if isinstance(cell, date):
            moment = cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day)
        elif found := SHORT_DATE.match(value := str(cell).strip()):
            day = _settled(value, readings[found[1]], orders)
            moment = _parse(value.replace(found[1], day.isoformat(), 1))
        else:
            moment = _parse(value)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    return parse


def _readings(text: str) -> dict[str, date]:
    """The date under each order that gives one."""
    days = {}
    for order, forms in ORDERS.items():
        for form in forms:
            with suppress(ValueError):
                days[order] = datetime.strptime(re.sub(r"\D+", " ", text), form).date()
    if "." in text and "day" in days:  # where dates are written with dots, the month is never first
        days.pop("month", None)
    return days


def _settled(value: str, days: dict[str, date], orders: list[str]) -> date:
    if not days:
        raise ValueError(f"{value[:80]!r} is not a date of the calendar. {REMEDY}")
    if not orders:
        raise ValueError(f"no one order of day, month and year fits all the column's dates. {REMEDY}")
    if len({days[order] for order in orders}) > 1:
        raise ValueError(
            f"{value[:80]!r} may have the {' or the '.join(orders)} first, and the column reads either way. {REMEDY}"
        )
    return days[orders[0]]


def _parse(value: str) -> datetime:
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
            return _from_words(value)
    except (ValueError, OverflowError):
        raise ValueError(f"{value[:80]!r} is not a time that pool5 can read. {REMEDY}") from None


def _from_number(number: float) -> datetime:
    if 20_000 < number < 80_000:  # a spreadsheet's count of days, 1954 to 2119
        return SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e8 < number / per_second < 1e10:
            return datetime.fromtimestamp(number / per_second, UTC)
    raise ValueError


def _from_words(value: str) -> datetime:
    def zone(name: str | None, seconds: int | None) -> int | None:
        if name and seconds is None:  # CST is three different zones
            raise ValueError
        return seconds

    # dateutil reads GMT+2 the POSIX way, as two hours behind, and fills gaps from its default.
    value = re.sub(r"(GMT|UTC)(?=[+-])", "", value)
    first, second = (
        parser.parse(value, default=default, tzinfos=zone) for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
    )
    if first != second:
        raise ValueError
    if not re.match(r"\D*\d{4}", CLOCK.sub("", value)) and not MONTH_NAME.search(value):  # nothing fixes the order
        for order in ("dayfirst", "yearfirst"):
            if parser.parse(value, parser.parserinfo(**{order: True}), tzinfos=zone) != first:
                raise ValueError
    return first
