"""Showing a run's progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass

from tqdm import tqdm

from pipeline.execution.plan import Plan
from pipeline.items import Task
from stores.logs import log_line

LINE_SECONDS = 10


@dataclass
class Amount:
    """An amount of work. Each member of an archive counts as a file."""

    files: float = 0.0
    size: float = 0.0  # in bytes

    def add(self, files: float, size: float) -> None:
        self.files += files
        self.size += size


class Progress:
    """Adds up the work of finished and running tasks, and prints it along with the run's messages."""

    def __init__(self, plan: Plan, quiet: bool) -> None:
        self._plan = plan
        self._quiet = quiet
        self._finished = Amount()
        self._running: dict[int, Amount] = defaultdict(Amount)  # by task
        self._bar: tqdm | None = None
        self._started = time.monotonic()
        self._last_line = self._started

    def say(self, message: str) -> None:
        if not self._quiet:
            tqdm.write(log_line(message), sys.stderr)

    def restart_clock(self) -> None:
        """Leave the time so far out of the rate."""
        self._started = time.monotonic()
        self._last_line = self._started
        if self._bar is not None:
            self._bar.reset()

    def advance(self, task: int, files: float, size: float) -> None:
        self._running[task].add(files, size)

    def finish(self, task: Task, rows: int) -> None:
        self._running.pop(task.id, None)
        self._finished.add(rows, task.size)

    def show(self) -> None:
        done = Amount()
        for amount in [self._finished, *self._running.values()]:
            done.add(amount.files, amount.size)
        if self._quiet or not done.files:
            return
        total = max(round(done.files), self._expected_files(done))
        if sys.stderr.isatty():
            self._update_bar(round(done.files), total)
        elif time.monotonic() - self._last_line >= LINE_SECONDS:
            self._print_line(done.files, total)

    def _expected_files(self, done: Amount) -> int:
        """How many files an archive holds is known only at its end, so that count is estimated from the bytes."""
        if self._plan.has_archives and done.size:
            return round(done.files * self._plan.total_bytes / done.size)
        return self._plan.file_count

    def _update_bar(self, done: int, total: int) -> None:
        if self._bar is None:
            self._bar = tqdm(total=total, initial=done, unit=" files", smoothing=0.05, dynamic_ncols=True)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def _print_line(self, files: float, total: int) -> None:
        self._last_line = time.monotonic()
        rate = files / (self._last_line - self._started)
        done = round(files)
        time_left = tqdm.format_interval((total - done) / rate)
        self.say(f"{done:,} of {total:,} files, {rate:,.1f} a second, {time_left} left")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
