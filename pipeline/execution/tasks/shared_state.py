"""What the threads of one worker's tasks share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.execution.contents import ClaimUnlessRemoved
from pipeline.execution.tasks.budget import Budget

if TYPE_CHECKING:
    from pipeline.networks.engine import Engine

OnProgress = Callable[[int, float, float], None]  # (task, more files done, more bytes done)


class FirstError:
    """Keeps the first error of any task, so that all the others can raise it too."""

    def __init__(self) -> None:
        self._error: BaseException | None = None

    def set(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error

    def raise_if_set(self) -> None:
        if self._error is not None:
            raise self._error


class EngineHandoff:
    """Passes the engine from the thread that loads it to the tasks that wait for it.

    A task asks for it only when it meets a new picture, so a run with none need not load any network.
    """

    def __init__(self, first_error: FirstError) -> None:
        self.loaded: Engine | None = None
        self.is_wanted = False
        self._first_error = first_error
        self._wait_is_over = threading.Event()

    def wait(self) -> "Engine":
        self.is_wanted = True
        self._wait_is_over.wait()
        self._first_error.raise_if_set()
        assert self.loaded is not None
        return self.loaded

    def provide(self, engine: "Engine") -> None:
        self.loaded = engine
        self._wait_is_over.set()

    def cancel(self) -> None:
        """Wake the waiting tasks, which then raise the first error."""
        self._wait_is_over.set()


@dataclass(frozen=True)
class SharedState:
    """Everything that `Services` needs from its worker."""

    engine: EngineHandoff
    first_error: FirstError
    claim: ClaimUnlessRemoved
    cores: int
    large_pictures: Budget  # in pixels
    on_progress: OnProgress
