"""Keeping one file from ending a run: a decoder that crashes, hangs or takes the machine's memory costs that file."""

import os
import resource
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from pipeline.execution.processes import Died
from pipeline.items import Item, Refusal, refusing
from stores.errors import Pool5Error
from stores.keys import KEY

SECONDS = 300  # the slowest decoders take about a minute over the largest pictures
MEMORY_BYTES = 2_400_000_000
CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
NO_NOTE = bytes(KEY.itemsize)


class Guard:
    """In a worker process. It notes in shared memory which content a decoder is working on, for `Suspects`."""

    def __init__(self, memory: int, culprits: dict[str, str]) -> None:
        self._memory, self._culprits = memory, culprits
        self._process = psutil.Process()

    @contextmanager
    def __call__(self, item: Item) -> Iterator[None]:
        os.pwrite(self._memory, str(item.content_hash).encode(), 0)
        signal.alarm(SECONDS)  # with no handler it ends the process, even inside a library's loop
        try:
            with refusing(item):
                try:
                    with self._memory_limit():
                        yield
                except MemoryError:
                    raise Refusal("too large: its decoder ran out of memory", retry=True) from None
        finally:
            signal.alarm(0)
            os.pwrite(self._memory, NO_NOTE, 0)

    def refuse_if_culprit(self, item: Item) -> None:
        if reason := self._culprits.get(str(item.content_hash)):
            item.refuse(Refusal(reason, retry=True))

    @contextmanager
    def _memory_limit(self) -> Iterator[None]:
        limits = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if sys.platform == "linux" and soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (self._process.memory_info().data + MEMORY_BYTES, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, limits)


class Suspects:
    """In the feeding process. It puts the deaths of one task's worker processes down to files."""

    def __init__(self) -> None:
        self.culprits: dict[str, str] = {}  # reasons, by content hash
        self._killed_during = Counter[str]()

    def blame(self, death: Died, memory: int) -> None:
        """Returns if the task may be tried again, and raises if the fault is the machine's."""
        content = os.pread(memory, len(NO_NOTE), 0).strip(b"\0").decode()
        if content and death.signal in CRASHES:
            self.culprits[content] = f"crashed the decoder: {death}"
        elif content and death.signal == signal.SIGALRM:
            self.culprits[content] = f"crashed the decoder: it was still at work after {SECONDS} s"
        elif content and death.signal == signal.SIGKILL:
            self._killed_during[content] += 1
            if self._killed_during[content] > 1:  # once may be another job's doing
                self.culprits[content] = "too large: this machine ran out of memory twice while decoding it"
        elif death.signal == signal.SIGKILL:
            raise MemoryError("a worker process was killed")
        else:
            raise Pool5Error(f"A worker process ended with {death}. See any message above.")
