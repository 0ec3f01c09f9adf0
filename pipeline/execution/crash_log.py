"""Finding a file that kills Dask workers, as one that crashes DALI would."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_one_suspect = threading.Lock()


class CrashLog:
    """A task's file in the run's folder. Each picture is noted there before and after it goes to DALI alone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._notes = Counter(path.read_text().split())

    def verdict(self, content: str) -> str | None:
        deaths = self._notes[f"+{content}"] - self._notes[f"-{content}"]
        # Once may be another task's doing, or a pre-emption.
        return "crashed the worker: twice, while it was being decoded" if deaths >= 2 else None

    @contextmanager
    def trial(self, content: str) -> Iterator[None]:
        with _one_suspect, self._path.open("ab", buffering=0) as log:
            log.write(f"+{content}\n".encode())
            yield
            log.write(f"-{content}\n".encode())
