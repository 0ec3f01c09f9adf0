"""Formats the progress messages that go to standard error."""

import sys
import time


def log_line(message: str) -> str:
    """Put the time before a message, unless it goes to a terminal, where it is read as it comes."""
    if sys.stderr.isatty():
        return message
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return f"{now} {message}"
