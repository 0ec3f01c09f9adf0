"""What the process that holds the store's lock does for its workers, be they threads or a cluster."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from pipeline.execution.ledger import Ledger
from pipeline.execution.plan import Plan
from pipeline.execution.processes import Processes
from pipeline.execution.progress import Progress
from pipeline.items import Job, Task
from pipeline.tags import tagging
from stores import manifest


@dataclass
class Coordinator:
    """The parts of a run that are the same here and on Dask."""

    job: Job
    plan: Plan
    ledger: Ledger
    progress: Progress
    processes: Processes

    def admit(self, recipes: dict[str, manifest.Recipe], computed_with: dict[str, str]) -> None:
        """Record a loaded engine's recipes, or refuse it if the store has others."""
        record = {key: value.partition(" (")[0] for key, value in computed_with.items()}
        manifest.register_all(self.job.store, tagging.with_default_tags(self.job.store, recipes), record)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Starting workers and loading networks, which is no part of the run's rate."""
        started, summary = time.monotonic(), self.ledger.summary
        yield
        summary.load_seconds = round(summary.load_seconds + time.monotonic() - started, 3)
        self.progress.restart_clock()

    def announce(self, computed_with: dict[str, str], notes: Iterable[str]) -> None:
        for note in notes:
            self.progress.say(note)
        self.progress.say("Device: {device}, {precision}. Decoder: {decoder}.".format(**computed_with))

    def done(self, task: Task, rows: pa.Table) -> None:
        self.ledger.add(task, rows)
        self.progress.finish(task, len(rows))
