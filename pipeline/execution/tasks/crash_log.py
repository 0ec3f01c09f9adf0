"""Finding a picture that kills a whole Dask worker, as one that crashes DALI would."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FATAL_DEATHS = 2  # one may be another task's doing, or a pre-emption

_one_trial_at_a_time = threading.Lock()


class CrashLog:
    """A task's log file, which outlives its worker.

    In a trial, one picture goes to DALI alone. The log gets `+HASH` before it and `-HASH` after it, so each `+` with no
    `-` is a death during that picture's trial.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._earlier_lines = Counter(path.read_text().split())

    def reason_to_refuse(self, content_hash: str) -> str | None:
        deaths = self._earlier_lines[f"+{content_hash}"] - self._earlier_lines[f"-{content_hash}"]
        return "crashed the worker: twice, while it was being decoded" if deaths >= FATAL_DEATHS else None

    @contextmanager
    def trial(self, content_hash: str) -> Iterator[None]:
        with _one_trial_at_a_time, self._path.open("ab", buffering=0) as log:
            log.write(f"+{content_hash}\n".encode())
            yield
            log.write(f"-{content_hash}\n".encode())
