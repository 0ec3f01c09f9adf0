"""Sharing a limited amount among threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """A semaphore whose takers each name their amount. One that wants more than there is gets it all."""

    def __init__(self, total: int) -> None:
        self._total = self._left = total
        self._changed = threading.Condition()

    @contextmanager
    def share(self, amount: int) -> Iterator[None]:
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
