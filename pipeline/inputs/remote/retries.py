"""The retry policy for an object store: how long to repeat a request, and when to decide that the store is down."""

import random
import time

from stores.errors import Pool5Error

ATTEMPTS = 12
FIRST_PAUSE = 0.05  # seconds; it doubles, so seven failures in a row cost 5 s at most
LONGEST_PAUSE = 2.0
REQUEST_SECONDS = 30  # no attempt begins later than this after the first
LOST_IN_A_ROW = 16  # requests, before the store is to blame and not their objects
DOWN_SECONDS = 30  # how long a store that is down is left alone


class StoreDown(Pool5Error):
    """No object can be read, so the run ends and no file is blamed."""


class RequestLost(Exception):
    """One request failed every time. It is no OSError, as fsspec's listings pass over those in silence."""


class Retries:
    """Counts the failed requests to one store, and says how long each should pause before its next attempt."""

    def __init__(self) -> None:
        self._lost_in_a_row = 0
        self._down_until = 0.0
        self._why_down = ""

    def raise_if_down(self) -> None:
        if time.monotonic() < self._down_until:
            raise StoreDown(
                f"The object store is not answering: {self._why_down}. Check the network and AWS_ENDPOINT_URL, "
                "and run the same command again: it goes on from here."
            )

    def deadline(self) -> float:
        """The time after which a request that starts now gets no further attempt."""
        self.raise_if_down()
        return time.monotonic() + REQUEST_SECONDS

    def record_answer(self) -> None:
        self._lost_in_a_row = 0

    def pause(self, attempts: int, deadline: float, cause: str, unreachable: bool = False) -> float:
        """The seconds to wait after a failed attempt. Raises when it was the last."""
        self.raise_if_down()
        if attempts < ATTEMPTS and time.monotonic() < deadline:
            longest = min(FIRST_PAUSE * 2 ** (attempts - 1), LONGEST_PAUSE)
            return random.uniform(longest / 2, longest)  # so that throttled requests do not all return at once
        self._lost_in_a_row += 1
        if unreachable or self._lost_in_a_row >= LOST_IN_A_ROW:
            self._down_until = time.monotonic() + DOWN_SECONDS
            self._why_down = cause
            self.raise_if_down()
        raise RequestLost(f"{cause}, after {attempts} attempts")
