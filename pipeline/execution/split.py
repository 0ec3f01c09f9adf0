"""Spreading a large archive over several tasks, so that one file can keep every worker busy."""

import functools
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count

from pipeline.execution.plan import ARCHIVED_IMAGE_BYTES, Plan
from pipeline.execution.processes import Child, Died, Processes
from pipeline.inputs import read
from pipeline.items import File, Span, Task

PARTS_A_SLOT = 4  # more would even out the end of a run, but each part reads a zip's whole index


def spread(plan: Plan, images_each: int, slots: int) -> Generator[Task, None, None]:
    """The plan's tasks, numbered anew. An archive is cut only if it is more than a slot's share of the work."""
    part_bytes = max(images_each * ARCHIVED_IMAGE_BYTES, plan.total("size") // (PARTS_A_SLOT * slots))
    numbers = count()
    with closing(_Surveyor()) as surveyor:
        for task in plan.tasks(images_each):
            first = next(numbers)
            task = replace(task, id=first, first_part=first)
            is_large = task.count == 1 and task.size > 2 * part_bytes
            for cut in surveyor.cuts(task.files[0], part_bytes) if is_large else ():
                size = min(part_bytes, task.size)
                yield replace(task, size=size, span=Span(task.span.start, cut))
                task = replace(task, id=next(numbers), size=task.size - size, span=Span(cut))
            yield task


class _Surveyor:
    """Finds the cuts in a process of its own, as that takes Python for each member of a tar."""

    def __init__(self) -> None:
        self._processes: Processes | None = None

    def cuts(self, file: File, part_bytes: int) -> Iterator[int]:
        """One at a time, so that work on the first part can begin at once."""
        self._processes = self._processes or Processes()
        child: Child = self._processes.start()
        with closing(child), suppress(Died):  # the rest is then one part, whose task will meet the cause
            while cut := child.call(_next_cut, file, part_bytes):
                yield cut

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()


_cuts = functools.cache(read.cuts)  # the same iterator for each call


def _next_cut(parent: object, file: File, part_bytes: int) -> int | None:
    return next(_cuts(file, part_bytes), None)
