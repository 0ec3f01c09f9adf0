"""A run's progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections import defaultdict

from tqdm import tqdm

from pipeline.execution.plan import Plan
from pipeline.items import Task
from stores.logs import log_line

LINE_SECONDS = 10


class Progress:
    def __init__(self, plan: Plan, quiet: bool) -> None:
        self._quiet = quiet
        self._files, self._bytes, self._archives = plan.files, plan.size, plan.has_archives
        self._done = [0.0, 0.0]  # files (an archive's members count one each) and bytes
        self._partly: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._bar: tqdm | None = None
        self._started = self._shown = time.monotonic()

    def say(self, message: str) -> None:
        if not self._quiet:
            tqdm.write(log_line(message), sys.stderr)

    def restart_clock(self) -> None:
        """Loading the networks is no part of the rate."""
        self._started = self._shown = time.monotonic()
        if self._bar is not None:
            self._bar.reset()

    def advance(self, task: int, files: float, size: float) -> None:
        part = self._partly[task]
        part[:] = part[0] + files, part[1] + size

    def finish(self, task: Task, rows: int) -> None:
        self._partly.pop(task.id, None)
        self._done = [self._done[0] + rows, self._done[1] + task.size]

    def show(self) -> None:
        files, size = map(sum, zip(self._done, *list(self._partly.values()), strict=True))
        if self._quiet or not files:
            return
        # How many images an archive holds is known only at its end.
        done = round(files)
        total = max(done, round(files * self._bytes / size) if self._archives and size else self._files)
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(total=total, initial=done, unit=" files", smoothing=0.05, dynamic_ncols=True)
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._shown >= LINE_SECONDS:
            self._shown = time.monotonic()
            rate = files / (self._shown - self._started)
            self.say(
                f"{done:,} of {total:,} files, {rate:,.1f} a second, {tqdm.format_interval((total - done) / rate)} left"
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
