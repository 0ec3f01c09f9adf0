"""Spreading a large archive over several tasks, so that one file can keep every worker busy."""

import functools
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count

from pipeline.execution.guard import Guard, ParserGuard
from pipeline.execution.plan import ARCHIVED_IMAGE_BYTES, Plan
from pipeline.execution.processes import Died, Parent, Processes
from pipeline.inputs import read
from pipeline.items import File, Span, Task

PARTS_A_SLOT = 4  # more would even out the end of a run, but each part reads a zip's whole index


def spread(plan: Plan, images_each: int, slots: int, processes: Processes) -> Generator[Task, None, None]:
    """The plan's tasks, numbered anew. An archive is cut only if it is more than a slot's share of the work."""
    part_bytes = max(images_each * ARCHIVED_IMAGE_BYTES, plan.size // (PARTS_A_SLOT * slots))
    numbers = count()
    for task in plan.tasks(images_each):
        first = next(numbers)
        task = replace(task, id=first, first_part=first)
        is_large = task.count == 1 and task.size > 2 * part_bytes
        for cut in _survey(task.files[0], part_bytes, processes) if is_large else ():
            size = min(part_bytes, task.size)
            yield replace(task, size=size, span=Span(task.span.start, cut))
            task = replace(task, id=next(numbers), size=task.size - size, span=Span(cut))
        yield task


def _survey(file: File, part_bytes: int, processes: Processes) -> Iterator[int]:
    """The cuts, one at a time so that work can begin at once. A worker process finds them, as a tar's take Python."""
    with closing(processes.start()) as child, suppress(Died):  # the rest is then one part, whose task meets the cause
        while cut := child.call(_next_cut, file, part_bytes):
            yield cut


@functools.cache  # the same iterator for each call
def _cuts(memory: int, file: File, part_bytes: int) -> Iterator[int]:
    return read.cuts(file, part_bytes, ParserGuard(Guard(memory, culprits={})))


def _next_cut(parent: Parent, file: File, part_bytes: int) -> int | None:
    return next(_cuts(parent.memory, file, part_bytes), None)
