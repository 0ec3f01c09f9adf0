"""Parses the date of an option such as `--since`."""

from datetime import UTC, date, datetime

from stores.errors import InputError
from stores.tables.times import time_parser


def moment(given: str | date, option: str) -> datetime:
    """A day means its first moment, and a time with no zone is in UTC. An ambiguous spelling is refused."""
    try:
        digits = given.strip() if isinstance(given, str) else ""
        if digits.isdigit() and len(digits) < len("20240131"):  # a year or a count of days is no timestamp
            raise ValueError(f"{given!r} is not a date. Write it as 2024-01-31 or 2024-01-31T14:30:00Z")
        parsed = time_parser([given])(given)
    except ValueError as error:
        raise InputError(f"{option}: {error}.") from None
    if parsed is None:
        raise InputError(f"{option} is empty. Write a date as 2024-01-31.")
    return parsed.astimezone(UTC)
