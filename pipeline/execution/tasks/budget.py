"""Sharing a limited amount among threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """A semaphore of which each thread takes an amount that it names. A request for over the total gets the total."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._left = total
        self._changed = threading.Condition()

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._left >= amount)
            self._left -= amount
        try:
            yield
        finally:
            with self._changed:
                self._left += amount
                self._changed.notify_all()
