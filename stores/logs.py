"""Progress messages on standard error."""

import sys
import time


def log_line(message: str) -> str:
    """A terminal shows a message as it comes. Anywhere else it is read later, so it starts with the time."""
    return message if sys.stderr.isatty() else f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {message}"
