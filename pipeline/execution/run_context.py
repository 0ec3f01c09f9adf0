"""What `local.py` and `dask_client.py` both need from the `extract` process while they run a plan's tasks."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from pipeline.execution.ledger import RowRecorder
from pipeline.execution.plan import Plan
from pipeline.execution.processes import ProcessLauncher
from pipeline.execution.progress import Progress
from pipeline.execution.summary import Summary
from pipeline.items import Job, Task
from pipeline.tags import tagging
from stores import manifest


@dataclass(frozen=True)
class RunContext:
    """The objects of one run, and the steps that are the same in this process and on Dask."""

    job: Job
    plan: Plan
    summary: Summary
    recorder: RowRecorder
    progress: Progress
    launcher: ProcessLauncher

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Time the starting of workers or the loading of networks, which is no part of the run's rate."""
        started = time.monotonic()
        yield
        self.summary.load_seconds = round(self.summary.load_seconds + time.monotonic() - started, 3)
        self.progress.restart_clock()

    def register_recipes(self, recipes: dict[str, manifest.Recipe], computed_with: dict[str, str]) -> None:
        """Record a loaded engine's recipes in the store. Raises if the store has different ones."""
        without_remarks = {key: value.partition(" (")[0] for key, value in computed_with.items()}
        manifest.register_all(self.job.store, tagging.with_default_tags(self.job.store, recipes), without_remarks)

    def announce_engine(self, computed_with: dict[str, str], notes: Iterable[str]) -> None:
        for note in notes:
            self.progress.say(note)
        self.progress.say("Device: {device}, {precision}. Decoder: {decoder}.".format(**computed_with))

    def task_finished(self, task: Task, rows: pa.Table) -> None:
        self.recorder.add(task, rows)
        self.progress.finish(task, len(rows))
