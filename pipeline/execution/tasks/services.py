"""The feeding process's side of a task: it answers the requests of the task's worker process."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pipeline.decoding.shared import Setup
from pipeline.execution.processes import WorkerProcess
from pipeline.execution.tasks.crash_log import CrashLog
from pipeline.execution.tasks.shared_state import SharedState

if TYPE_CHECKING:
    from pipeline.networks.lane import Lane


@dataclass
class PooledProcess:
    """A worker process that is kept from task to task, with the device buffers that it gets at its first picture."""

    process: WorkerProcess
    lane: "Lane | None" = None


class Services:
    """The methods that a worker process may call on its `parent` during one attempt at a task."""

    def __init__(
        self, shared: SharedState, pooled: PooledProcess, task: int, rows: list[pa.Table], crash_log: CrashLog | None
    ) -> None:
        """The task's finished rows are appended to `rows`."""
        self._shared = shared
        self._pooled = pooled
        self._task = task
        self._rows = rows
        self._crash_log = crash_log
        self._shard_files = 0
        self._shard_bytes = 0
        self._reservation = ExitStack()
        self._trial = ExitStack()

    def close(self) -> None:
        """Release whatever the process still holds, as it does if it has died."""
        self._reservation.close()
        self._trial.close()
        self._release_features()

    def cores(self) -> int:
        return self._shared.cores

    def claim(self, hashes: list[str], needs_features: np.ndarray) -> tuple[np.ndarray, list[int | None]]:
        return self._shared.claim(self._task, hashes, needs_features)

    def setup(self) -> Setup:
        return self._shared.engine.wait().setup

    def reserve(self, pixels: int) -> None:
        """Wait until a picture this large may be decoded. It replaces the task's last reservation, so 0 ends that."""
        self._reservation.close()
        self._reservation.enter_context(self._shared.large_pictures.reserve(pixels))

    def decode(self, entries: np.ndarray) -> np.ndarray:
        return self._lane().decode(entries)

    def announce_shard(self, files: int, size: int) -> None:
        """Give the size of the shard that `compute` gets next, for the progress bar."""
        self._shard_files = files
        self._shard_bytes = size

    def compute(self, decoded_here: np.ndarray, rows: dict[str, np.ndarray]) -> int:
        def advance(share: float) -> None:
            self._shared.first_error.raise_if_set()
            self._shared.on_progress(self._task, share * self._shard_files, share * self._shard_bytes)

        return self._lane().compute(decoded_here, rows, advance)

    def report(self, rows: pa.Table) -> None:
        """Take the task's next rows, whose features are written."""
        self._rows.append(rows)
        self._release_features()

    def begin_trial(self, content_hash: str) -> str | None:
        """Begin a picture's trial (see CrashLog), or else return the reason to refuse it."""
        assert self._crash_log is not None
        if reason := self._crash_log.reason_to_refuse(content_hash):
            return reason
        self._trial.enter_context(self._crash_log.trial(content_hash))
        return None

    def end_trial(self) -> None:
        self._trial.close()

    def _lane(self) -> "Lane":
        engine = self._shared.engine.wait()
        if self._pooled.lane is None:
            self._pooled.lane = engine.lane(self._pooled.process.memory)
        return self._pooled.lane

    def _release_features(self) -> None:
        if self._pooled.lane is not None:
            self._pooled.lane.release()
