"""Running tasks on one device. A local run and every Dask worker use this same code.

Each task has a worker process, which reads, decodes and writes (`tasks/run.py`), and a thread in this process, which
answers its requests (`tasks/services.py`). So all stages overlap, and the number of tasks at once bounds the memory.
"""

import queue
import threading
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.execution.contents import Claim, ClaimUnlessRemoved
from pipeline.execution.guard import FatalFiles
from pipeline.execution.processes import ProcessDied, ProcessLauncher
from pipeline.execution.tasks.budget import Budget
from pipeline.execution.tasks.crash_log import CrashLog
from pipeline.execution.tasks.run import Attempt, run_task
from pipeline.execution.tasks.services import PooledProcess, Services
from pipeline.execution.tasks.shared_state import EngineHandoff, FirstError, OnProgress, SharedState
from pipeline.inputs.formats import MAX_PIXELS
from pipeline.items import Job, Task, concat_results
from stores.errors import Pool5Error

if TYPE_CHECKING:
    from pipeline.networks.engine import Engine

MOST_TASKS_ON_GPU = 32
MOST_TASKS_ON_CPU = 16
CORES_PER_LARGEST_PICTURE = 8  # so many cores share the memory that the largest allowed picture takes


def tasks_at_once(on_gpu: bool, cores: int) -> int:
    """On a GPU, enough to use every core while a few wait for the networks or the disk. A CPU needs few to stay fed."""
    if on_gpu:
        return min(MOST_TASKS_ON_GPU, cores + 4, 2 * cores)
    return min(MOST_TASKS_ON_CPU, 2 + cores // 4)


class Worker:
    """Runs each task in a worker process, and in a new one if a file kills that. The first error stops all tasks.

    Call `run` from one thread for each task. The worker closes the launcher and the engine that it is given.
    """

    def __init__(
        self,
        job: Job,
        claim: Claim,
        cores: int,
        launcher: ProcessLauncher,
        on_progress: OnProgress = lambda task, files, size: None,
    ) -> None:
        first_error = FirstError()
        self.job = job
        self.shared = SharedState(
            engine=EngineHandoff(first_error),
            first_error=first_error,
            claim=ClaimUnlessRemoved(job.store, claim),
            cores=cores,
            large_pictures=Budget(MAX_PIXELS * max(1, cores // CORES_PER_LARGEST_PICTURE)),
            on_progress=on_progress,
        )
        self._launcher = launcher
        self._idle_processes: queue.LifoQueue[PooledProcess] = queue.LifoQueue()
        self._rows_so_far: dict[int, list[pa.Table]] = {}  # of each unfinished task
        self._users = 1  # the owner until it calls `close`, and each running task
        self._users_lock = threading.Lock()

    def use_engine(self, engine: "Engine") -> None:
        """Tasks may start before this call. They wait for it at their first new picture."""
        with ExitStack() as on_failure:
            on_failure.callback(engine.close)
            engine.open_lanes(self._launcher.common_memory)
            on_failure.pop_all()
        self.shared.engine.provide(engine)

    def run(self, task: Task, crash_log: CrashLog | None = None) -> pa.Table:
        """Write the task's shards, and return its rows."""
        self._add_user()
        rows = self._rows_so_far[task.id] = []
        fatal_files = FatalFiles()
        try:
            is_finished = False
            while not is_finished:
                is_finished = self._attempt(task, rows, fatal_files, crash_log)
        except BaseException as error:
            self.stop(error)
            self.shared.first_error.raise_if_set()  # this error may only be a result of the first
        finally:
            self._remove_user()
        del self._rows_so_far[task.id]
        return concat_results(rows)

    def _attempt(self, task: Task, rows: list[pa.Table], fatal_files: FatalFiles, crash_log: CrashLog | None) -> bool:
        """Go on with a task after its `rows`, and add to them. Returns False if a file killed the worker process."""
        done = concat_results(rows)
        attempt = Attempt(
            rows_done=len(done),
            computed=set(done["content_hash"].filter(done["computed"]).to_pylist()),
            fatal_files=fatal_files.reasons,
            with_trials=crash_log is not None,
        )
        pooled = self._take_process()
        services = Services(self.shared, pooled, task.id, rows, crash_log)
        with ExitStack() as on_failure, closing(services):
            on_failure.callback(pooled.process.close)
            try:
                pooled.process.call(run_task, self.job, task, attempt, services=services)
            except ProcessDied as death:
                fatal_files.record_death(death, pooled.process.memory)
                return False
            on_failure.pop_all()
        self._idle_processes.put(pooled)
        return True

    def _take_process(self) -> PooledProcess:
        try:
            return self._idle_processes.get_nowait()
        except queue.Empty:
            return PooledProcess(self._launcher.start())

    def unfinished_rows(self) -> dict[int, pa.Table]:
        """The first rows of each task that was cut short. Their shards are written."""
        return {task: concat_results(rows) for task, rows in list(self._rows_so_far.items())}

    def stop(self, error: BaseException) -> None:
        """Make every task raise the first error soon."""
        self.shared.first_error.set(error)
        self._launcher.abort()
        self.shared.engine.cancel()

    def close(self) -> None:
        """Stop the tasks. It does not wait for them, as they may need the thread that calls it."""
        self.stop(Pool5Error("The run has ended."))
        self._remove_user()

    def _add_user(self) -> None:
        with self._users_lock:
            self.shared.first_error.raise_if_set()
            self._users += 1

    def _remove_user(self) -> None:
        """The last user frees the processes and the engine, so that no task loses them while it runs."""
        with self._users_lock:
            self._users -= 1
            if self._users:
                return
        self._launcher.close()
        while not self._idle_processes.empty():
            self._idle_processes.get().process.close()
        if self.shared.engine.loaded is not None:
            self.shared.engine.loaded.close()
