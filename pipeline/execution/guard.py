"""Time and memory limits around decoders and archive parsers, so that a crash or a hang costs one file, not the run.

Before each risky step, a worker process writes a note to shared memory that says which step it is. If the process
dies, the feeding process reads the note and tries the task again, and the new process refuses that file.
"""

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

from pipeline.execution.processes import ProcessDied
from pipeline.inputs.formats import MAX_PIXELS
from pipeline.items import File, Item, Refusal, refusing
from stores.errors import Pool5Error
from stores.keys import KEY, content_hash

SECONDS = 300  # for one step. The slowest decoders take about a minute over the largest pictures.
MEMORY_BYTES = 2_400_000_000  # that a decoder may take
PARSER_BYTES = 600_000_000  # that an archive's parser may take without a reservation
LARGE_PARSER_BYTES = 1_800_000_000  # that it may take for each largest picture's worth of memory that it reserves
HUGE_PIXELS = 64_000_000
CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
NO_NOTE = bytes(KEY.itemsize)  # a note is a picture's content hash, or a hash that stands for a parser's step
T = TypeVar("T")


class Guard:
    """Limits a decoder's time and memory in a worker process, and notes which picture it is working on."""

    def __init__(self, memory: int, fatal_files: dict[str, str]) -> None:
        """`memory` is the process's memory file, and `fatal_files` is `FatalFiles.reasons`."""
        self._memory = memory
        self._fatal_files = fatal_files
        self._process = psutil.Process()

    @contextmanager
    def __call__(self, item: Item) -> Iterator[None]:
        """Run a decoder on this item. If it fails, the item is refused."""
        with refusing(item):
            try:
                with self.watching(str(item.content_hash), self.memory_in_use() + MEMORY_BYTES):
                    yield
            except MemoryError:
                raise Refusal("too large: its decoder ran out of memory", retry=True) from None

    def refuse_if_fatal(self, item: Item) -> None:
        if reason := self._fatal_files.get(str(item.content_hash)):
            item.refuse(Refusal(reason, retry=True))

    def memory_in_use(self) -> int:
        return self._process.memory_info().data if sys.platform == "linux" else 0

    @contextmanager
    def watching(self, note: str, most_bytes: int) -> Iterator[None]:
        """Limit this process's time and memory. Raises Refusal if the step with this note has killed a process."""
        if reason := self._fatal_files.get(note):
            raise Refusal(reason, retry=True)
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        os.pwrite(self._memory, note.encode(), 0)
        signal.alarm(SECONDS)  # with no handler it ends the process, even inside a library's loop
        if sys.platform == "linux" and soft_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, hard_limit))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))
            signal.alarm(0)
            os.pwrite(self._memory, NO_NOTE, 0)


class ParserGuard:
    """Runs an archive's parser one step at a time under a Guard.

    A parser that runs out of memory reserves more from the budget for large pictures, starts again, and skips the
    results that it has given already.
    """

    def __init__(self, guard: Guard, reserve: Callable[[int], None] = lambda pixels: None, cores: int = 0) -> None:
        self._guard = guard
        self._reserve = reserve
        self._reservations = sorted({0, min(1, cores), cores // 2})  # to try in turn, counted in largest pictures
        self._parser: Iterator[Any] | None = None  # None when it must be started again
        self._memory_at_start = 0
        self.has_reserved = False

    def make_room(self, pixels: int) -> None:
        """A huge picture does not fit beside a large parser. So that parser is dropped, and later starts again."""
        if self.has_reserved and pixels > HUGE_PIXELS:
            self._parser = None
            release_free_memory()

    def __call__(self, file: File, parse: Callable[[], Iterator[T]]) -> Iterator[T]:
        steps_done = 0
        try:
            for reservation in self._reservations:
                self._parser = None
                allowed_bytes = self._reserve_memory(reservation)
                with suppress(MemoryError):
                    while (result := self._step(file, parse, steps_done, allowed_bytes)) is not None:
                        steps_done += 1
                        yield result
                    return
        finally:
            self._parser = None
            self._end_reservation()
        remedy = "unless it is damaged, write it with smaller row groups or batches"
        raise Refusal(f"too large: reading it takes over {allowed_bytes:,} bytes at once; {remedy}", retry=True)

    def _reserve_memory(self, largest_pictures: int) -> int:
        """Wait for the reservation, and return how many bytes the parser may then take."""
        if not largest_pictures:
            return PARSER_BYTES
        self.has_reserved = True
        self._reserve(largest_pictures * MAX_PIXELS)
        return largest_pictures * LARGE_PARSER_BYTES

    def _end_reservation(self) -> None:
        if self.has_reserved:
            self.has_reserved = False
            release_free_memory()
            self._reserve(0)

    def _step(self, file: File, parse: Callable[[], Iterator[T]], steps_done: int, allowed_bytes: int) -> T | None:
        if self._parser is None:
            self._memory_at_start = self._guard.memory_in_use()
            self._parser = islice(parse(), steps_done, None)
        # The note names the step, so that a task that is tried again gives the same rows up to it.
        note = content_hash(f"{file.source}/{file.path}/{steps_done}".encode())
        with self._guard.watching(note, self._memory_at_start + allowed_bytes):
            return next(self._parser, None)


def release_free_memory() -> None:
    """malloc keeps what a decoder or a parser has freed, which can be a gigabyte."""
    pa.system_memory_pool().release_unused()


class FatalFiles:
    """Collects, in the feeding process, the files that have killed one task's worker processes."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # by the Guard's note
        self._kills = Counter[str]()  # by the Guard's note, the deaths by SIGKILL

    def record_death(self, death: ProcessDied, memory: int) -> None:
        """Read the dead process's note. Raises if there is none, as the fault is then the machine's or pool5's."""
        note = os.pread(memory, len(NO_NOTE), 0).strip(b"\0").decode()
        if note and death.signal in CRASH_SIGNALS:
            self.reasons[note] = f"crashed the decoder: {death}"
        elif note and death.signal == signal.SIGALRM:
            self.reasons[note] = f"crashed the decoder: it was still at work after {SECONDS} s"
        elif note and death.signal == signal.SIGKILL:
            self._kills[note] += 1
            if self._kills[note] > 1:  # once may be another job's doing
                self.reasons[note] = "too large: this machine ran out of memory twice while decoding it"
        elif death.signal == signal.SIGKILL:
            raise MemoryError("a worker process was killed")
        else:
            raise Pool5Error(f"A worker process ended with {death}. See any message above.")
