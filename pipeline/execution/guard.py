"""Keeping one file from ending a run: a library that crashes, hangs or takes the machine's memory costs that file."""

import os
import resource
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, TypeVar

import psutil
import pyarrow as pa

from pipeline.execution.processes import Died
from pipeline.inputs.formats import MAX_PIXELS
from pipeline.items import File, Item, Refusal, refusing
from stores.errors import Pool5Error
from stores.keys import KEY, content_hash

SECONDS = 300  # the slowest decoders take about a minute over the largest pictures
MEMORY_BYTES = 2_400_000_000
PARSER_BYTES = 600_000_000  # that an archive's parser may take without asking
LARGE_PARSER_BYTES = 1_800_000_000  # for every two cores. It first reserves the memory of a largest picture.
HUGE_PIXELS = 64_000_000
CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
NO_NOTE = bytes(KEY.itemsize)
T = TypeVar("T")


class Guard:
    """In a worker process. It notes in shared memory what a decoder or a parser is working on, for `Suspects`."""

    def __init__(self, memory: int, culprits: dict[str, str]) -> None:
        self._memory, self._culprits = memory, culprits
        self._process = psutil.Process()

    @contextmanager
    def __call__(self, item: Item) -> Iterator[None]:
        with refusing(item):
            try:
                with self.watching(str(item.content_hash), self.memory_in_use() + MEMORY_BYTES):
                    yield
            except MemoryError:
                raise Refusal("too large: its decoder ran out of memory", retry=True) from None

    def refuse_if_culprit(self, item: Item) -> None:
        if reason := self._culprits.get(str(item.content_hash)):
            item.refuse(Refusal(reason, retry=True))

    def memory_in_use(self) -> int:
        return self._process.memory_info().data if sys.platform == "linux" else 0

    @contextmanager
    def watching(self, note: str, most_bytes: int) -> Iterator[None]:
        """Limit this process's time and memory. Raises Refusal if work under the same note has killed one before."""
        if reason := self._culprits.get(note):
            raise Refusal(reason, retry=True)
        limits = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        os.pwrite(self._memory, note.encode(), 0)
        signal.alarm(SECONDS)  # with no handler it ends the process, even inside a library's loop
        if sys.platform == "linux" and soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, limits)
            signal.alarm(0)
            os.pwrite(self._memory, NO_NOTE, 0)


class ParserGuard:
    """Guards each step of an archive's parser. One that runs out of memory waits for more, and starts again."""

    def __init__(self, guard: Guard, reserve: Callable[[int], None] = lambda pixels: None, cores: int = 0) -> None:
        self._guard, self._reserve = guard, reserve
        self._shares = sorted({0, min(1, cores), cores // 2})  # of LARGE_PARSER_BYTES, to try in turn
        self._results: Iterator[Any] | None = None  # of the parser that is at work
        self._memory_before = 0  # in use when it started
        self.has_reserved = False

    def make_room(self, pixels: int) -> None:
        """A huge picture does not fit beside a large parser. So that parser is dropped, and later starts again."""
        if self.has_reserved and pixels > HUGE_PIXELS:
            self._results = None
            give_back_free_memory()

    def __call__(self, file: File, parse: Callable[[], Iterator[T]]) -> Iterator[T]:
        done = 0
        try:
            for shares in self._shares:
                self._results = None
                if shares:
                    self.has_reserved = True
                    self._reserve(shares * MAX_PIXELS)
                allowed = shares * LARGE_PARSER_BYTES or PARSER_BYTES
                with suppress(MemoryError):
                    while (result := self._step(file, done, parse, allowed)) is not None:
                        done += 1
                        yield result
                    return
        finally:
            self._results = None
            if self.has_reserved:
                self.has_reserved = False
                give_back_free_memory()
                self._reserve(0)
        remedy = "unless it is damaged, write it with smaller row groups or batches"
        raise Refusal(f"too large: reading it takes over {allowed:,} bytes at once; {remedy}", retry=True)

    def _step(self, file: File, done: int, parse: Callable[[], Iterator[T]], allowed: int) -> T | None:
        if self._results is None:
            self._memory_before = self._guard.memory_in_use()
            self._results = islice(parse(), done, None)
        # The note names the step, so that a task that is tried again gives the same rows up to it.
        note = content_hash(f"{file.source}/{file.path}/{done}".encode())
        with self._guard.watching(note, self._memory_before + allowed):
            return next(self._results, None)


def give_back_free_memory() -> None:
    """malloc keeps what a decoder or a parser has freed, which can be a gigabyte."""
    pa.system_memory_pool().release_unused()


class Suspects:
    """In the feeding process. It puts the deaths of one task's worker processes down to files."""

    def __init__(self) -> None:
        self.culprits: dict[str, str] = {}  # reasons, by content hash or by the note of a parser's step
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
