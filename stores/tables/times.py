"""Parses times in the spellings that exports use. The order of day, month and year is never guessed."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from dateutil import parser

from stores.tables.cells import SCIENTIFIC_NUMBER, is_empty, quoted

# A short date is three numbers that do not start with a full year, such as 01/02/2024 or 24-01-05.
SHORT_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?"  # perhaps after a weekday
    r"(?:\d+:[\d:]+(?: ?[ap]m)?\W+)?"  # or a time of day
    r"(?P<date>\d{1,2}(?P<separator>[/.-] ?| )\d{1,2}(?P=separator)(?:\d{4}|\d{1,2}))(?!\d)",
    re.IGNORECASE,
)
# The formats of a short date, by the part that comes first.
ORDERS = {"day": ("%d %m %Y", "%d %m %y"), "month": ("%m %d %Y", "%m %d %y"), "year": ("%y %m %d",)}
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
TWITTER_TIME = re.compile(r"\w{3} \w{3} \d\d \d\d:\d\d:\d\d [+-]\d{4} \d{4}")
TIME_OF_DAY = re.compile(r"\d+:[\d:.]+")
MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
NUMBER = re.compile(r"\d+(\.\d+)?")
LONGEST_TIME = 80  # characters
SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
SECONDS_IN_A_DAY = 86_400
REMEDY = "Write times as 2024-01-31 or 2024-01-31T14:30:00Z"


def time_parser(column: Sequence[Any]) -> Callable[[Any], datetime | None]:
    """A parser for this column's cells. The whole column decides whether the day, month or year comes first."""
    return _TimeColumn(column).parse


class _TimeColumn:
    """Parses the cells of one column, whose short dates must all have the same order."""

    def __init__(self, column: Sequence[Any]) -> None:
        matches = (SHORT_DATE.match(cell.strip()) for cell in column if isinstance(cell, str))
        short_dates = {found["date"] for found in matches if found}
        self._readings = {text: _date_by_order(text) for text in short_dates}
        valid_readings = [by_order for by_order in self._readings.values() if by_order]
        self._orders = [order for order in ORDERS if all(order in by_order for by_order in valid_readings)]

    def parse(self, cell: Any) -> datetime | None:
        if is_empty(cell):
            return None
        if isinstance(cell, datetime):
            moment = cell
        elif isinstance(cell, date):
            moment = datetime(cell.year, cell.month, cell.day)
        else:
            moment = self._parse_text(str(cell).strip())
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    def _parse_text(self, value: str) -> datetime:
        short_date = SHORT_DATE.match(value) if self._readings else None
        if short_date:
            day = self._only_reading(short_date["date"], value)
            value = value.replace(short_date["date"], day.isoformat(), 1)
        try:
            return _parse(value)
        except (ValueError, OverflowError):
            raise ValueError(f"{quoted(value)} is not a time that pool5 can read. {REMEDY}") from None

    def _only_reading(self, short_date: str, value: str) -> date:
        """The date that the column's possible orders agree on."""
        by_order = self._readings[short_date]
        if not by_order:
            raise ValueError(f"{quoted(value)} is not a date of the calendar. {REMEDY}")
        if not self._orders:
            raise ValueError(f"no one order of day, month and year fits all the column's dates. {REMEDY}")
        possible_dates = {by_order[order] for order in self._orders}
        if len(possible_dates) > 1:
            parts = " or the ".join(self._orders)
            raise ValueError(f"{quoted(value)} may have the {parts} first, and the column reads either way. {REMEDY}")
        return possible_dates.pop()


def _date_by_order(short_date: str) -> dict[str, date]:
    """The date under each order that gives a valid one."""
    numbers = re.sub(r"\D+", " ", short_date)
    by_order = {}
    for order, formats in ORDERS.items():
        for date_format in formats:
            with suppress(ValueError):
                by_order[order] = datetime.strptime(numbers, date_format).date()
    if "." in short_date and "day" in by_order:  # where dates are written with dots, the month is never first
        by_order.pop("month", None)
    return by_order


def _parse(value: str) -> datetime:
    if len(value) > LONGEST_TIME:
        raise ValueError("too long")
    if not ISO_DATE.match(value):  # the commonest spelling needs none of these tests
        if SCIENTIFIC_NUMBER.fullmatch(value):
            raise ValueError("rounded by a spreadsheet")
        if NUMBER.fullmatch(value) and len(value) != len("20240131"):
            return _from_number(float(value))
        if TWITTER_TIME.fullmatch(value):
            return parsedate_to_datetime(value)
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        return _from_words(value)


def _from_number(number: float) -> datetime:
    if 20_000 < number < 80_000:  # a spreadsheet's count of days, 1954 to 2119
        return SPREADSHEET_EPOCH + timedelta(seconds=round(number * SECONDS_IN_A_DAY))
    for units_per_second in (1, 1e3, 1e6, 1e9):
        seconds = number / units_per_second
        if 1e8 < seconds < 1e10:  # Unix time, 1973 to 2286
            return datetime.fromtimestamp(seconds, UTC)
    raise ValueError("out of range")


def _from_words(value: str) -> datetime:
    value = re.sub(r"(GMT|UTC)(?=[+-])", "", value)  # dateutil reads GMT+2 the POSIX way, as two hours behind
    # dateutil takes a missing year, month or day from its default, so two defaults show whether one is missing.
    moment = parser.parse(value, default=datetime(2000, 1, 1), tzinfos=_zone_offset)
    if moment != parser.parse(value, default=datetime(2004, 3, 3), tzinfos=_zone_offset):
        raise ValueError("incomplete")
    starts_with_year = re.match(r"\D*\d{4}", TIME_OF_DAY.sub("", value))
    if starts_with_year or MONTH_NAME.search(value):
        return moment
    for other_order in (parser.parserinfo(dayfirst=True), parser.parserinfo(yearfirst=True)):
        if parser.parse(value, other_order, tzinfos=_zone_offset) != moment:
            raise ValueError("ambiguous")
    return moment


def _zone_offset(name: str | None, seconds: int | None) -> int | None:
    if name and seconds is None:  # CST is three different zones
        raise ValueError("ambiguous zone")
    return seconds
