"""A device and the worker processes that keep it fed. A single process and every Dask worker run this same code.

Each task has a process, which reads, decodes and writes (`task.py`), and a thread here, which answers its requests.
So all stages overlap, and the number of tasks at once bounds the memory.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pipeline.decoding.shared import Setup
from pipeline.execution.budget import Budget
from pipeline.execution.crash_log import CrashLog
from pipeline.execution.guard import Suspects
from pipeline.execution.processes import Child, Died, Processes
from pipeline.execution.task import Attempt, run_task
from pipeline.inputs.formats import MAX_PIXELS
from pipeline.items import RESULT, Job, Task
from stores import removals
from stores.errors import Pool5Error

if TYPE_CHECKING:
    from pipeline.networks.engine import Engine
    from pipeline.networks.lane import Lane

Claim = Callable[[int, list[str]], list[int]]  # (task, hashes) -> the task that computes each hash


MOST_TASKS = 32


def tasks_at_once(on_gpu: bool, cores: int) -> int:
    """On a GPU, enough to use every core while a few wait for the networks or the disk. A CPU needs few to stay fed."""
    return min(MOST_TASKS, cores + 4, 2 * cores) if on_gpu else min(16, 2 + cores // 4)


class Seat:
    """A worker process and, from its first new content on, its lane to the device."""

    def __init__(self, child: Child) -> None:
        self.child = child
        self.lane: Lane | None = None


class Worker:
    """Runs tasks, each in the thread that calls `run`. The first error stops them all."""

    def __init__(self, job: Job, claim: Claim, cores: int, processes: Processes) -> None:
        """`processes` is closed with this worker."""
        self.job, self._claim = job, claim
        self._removed = removals.read(job.store)
        self.cores = cores
        self.large_pictures = Budget(MAX_PIXELS * max(1, cores // 8))
        self.on_progress: Callable[[int, float, float], None] = lambda task, files, size: None
        self.engine: Engine | None = None
        self.wants_engine, self._can_go_on = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._users, self._users_lock = 1, threading.Lock()  # the owner, and each task that is running
        self._processes = processes
        self._idle: queue.LifoQueue[Seat] = queue.LifoQueue()
        self._reported: dict[int, list[pa.Table]] = {}  # by unfinished task

    def start(self, engine: "Engine") -> None:
        """Tasks wait for this when they first meet new content, so a run with none loads no network."""
        self.engine = engine
        engine.open_lanes(self._processes.common_memory)
        self._can_go_on.set()

    def stop(self, error: BaseException) -> None:
        """Make every task raise the first error soon."""
        self._error = self._error or error
        self._processes.abort()
        self._can_go_on.set()

    def close(self) -> None:
        """It does not wait for tasks, which may need the thread that calls it. The last of them frees everything."""
        self.stop(Pool5Error("The run has ended."))
        self._leave()

    def _enter(self) -> None:
        with self._users_lock:
            self.check()
            self._users += 1

    def _leave(self) -> None:
        with self._users_lock:
            self._users -= 1
            if self._users:
                return
        self._processes.close()
        while not self._idle.empty():
            self._idle.get().child.close()
        if self.engine is not None:
            self.engine.close()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def claim(self, task: int, hashes: list[str], lacking: np.ndarray) -> tuple[np.ndarray, list[int | None]]:
        """For each hash: whether it was removed and, for those in the mask `lacking`, the task that computes it."""
        removed = removals.among(hashes, self._removed)
        wanted = lacking & ~removed
        owners = np.full(len(hashes), None)
        if wanted.any():
            owners[wanted] = self._claim(task, list(compress(hashes, wanted.tolist())))
        return removed, owners.tolist()

    def loaded_engine(self) -> "Engine":
        self.wants_engine.set()
        self._can_go_on.wait()
        self.check()
        assert self.engine is not None
        return self.engine

    def unfinished_rows(self) -> dict[int, pa.Table]:
        """The first rows of each task that was cut short. Their shards are written."""
        return {task: _joined(tables) for task, tables in list(self._reported.items())}

    def run(self, task: Task, crash_log: CrashLog | None = None) -> pa.Table:
        """Write the task's shards, then return its rows."""
        self._enter()
        reported = self._reported[task.id] = []
        suspects = Suspects()
        try:
            while not self._attempt(task, reported, suspects, crash_log):
                pass
        except BaseException as error:
            self.stop(error)
            self.check()  # this error may only be a result of the first
        finally:
            self._leave()
        del self._reported[task.id]
        return _joined(reported)

    def _attempt(self, task: Task, reported: list[pa.Table], suspects: Suspects, crash_log: CrashLog | None) -> bool:
        """False if a file killed the worker process. The next attempt goes on after the rows that were reported."""
        done = _joined(reported)
        computed = set(done["content_hash"].filter(done["computed"]).to_pylist())
        attempt = Attempt(len(done), computed, suspects.culprits, one_by_one=crash_log is not None)
        try:
            seat = self._idle.get_nowait()
        except queue.Empty:
            seat = Seat(self._processes.start())
        with ExitStack() as on_failure, Services(self, seat, task.id, reported, crash_log) as services:
            on_failure.callback(seat.child.close)
            try:
                seat.child.call(run_task, self.job, task, attempt, services=services)
            except Died as death:
                suspects.blame(death, seat.child.memory)
                return False
            on_failure.pop_all()
        self._idle.put(seat)
        return True


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables([RESULT.empty_table(), *tables])


class Services:
    """What a worker process may ask for during one task."""

    def __init__(
        self, worker: Worker, seat: Seat, task: int, reported: list[pa.Table], crash_log: CrashLog | None
    ) -> None:
        self._worker, self._seat, self._task, self._crash_log = worker, seat, task, crash_log
        self._reported = reported
        self._shard_files = self._shard_bytes = 0
        self._reservation, self._trial = ExitStack(), ExitStack()

    def __enter__(self) -> "Services":
        return self

    def __exit__(self, *error: object) -> None:
        self._reservation.close()
        self._trial.close()
        self._release_lane()

    def claim(self, hashes: list[str], lacking: np.ndarray) -> tuple[np.ndarray, list[int | None]]:
        return self._worker.claim(self._task, hashes, lacking)

    def setup(self) -> Setup:
        return self._worker.loaded_engine().setup

    def decode(self, entries: np.ndarray) -> np.ndarray:
        return self._lane().decode(entries)

    def size_next_shard(self, files: int, size: int) -> None:
        """For the progress bar."""
        self._shard_files, self._shard_bytes = files, size

    def compute(self, decoded_here: np.ndarray, rows: dict[str, np.ndarray]) -> int:
        def advance(share: float) -> None:
            self._worker.check()
            self._worker.on_progress(self._task, share * self._shard_files, share * self._shard_bytes)

        return self._lane().compute(decoded_here, rows, advance)

    def report(self, rows: pa.Table) -> None:
        """The task's next rows, whose features are written."""
        self._reported.append(rows)
        self._release_lane()

    def cores(self) -> int:
        return self._worker.cores

    def reserve(self, pixels: int) -> None:
        """Wait until a picture this large may be decoded. It replaces the task's last reservation, so 0 ends that."""
        self._reservation.close()
        self._reservation.enter_context(self._worker.large_pictures.share(pixels))

    def begin_trial(self, content: str) -> str | None:
        """The reason to refuse this content. Without one, it is noted as the suspect until `end_trial`."""
        assert self._crash_log is not None
        if reason := self._crash_log.verdict(content):
            return reason
        self._trial.enter_context(self._crash_log.trial(content))
        return None

    def end_trial(self) -> None:
        self._trial.close()

    def _lane(self) -> "Lane":
        engine = self._worker.loaded_engine()
        self._seat.lane = self._seat.lane or engine.lane(self._seat.child.memory)
        return self._seat.lane

    def _release_lane(self) -> None:
        if self._seat.lane is not None:
            self._seat.lane.release()
