"""Cutting a large archive into several tasks, so that one file can keep every worker process busy."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count

from pipeline.execution.guard import Guard, ParserGuard
from pipeline.execution.plan import ARCHIVED_IMAGE_BYTES, Plan
from pipeline.execution.processes import ParentProxy, ProcessDied, ProcessLauncher
from pipeline.inputs import read
from pipeline.items import File, Span, Task

PARTS_A_SLOT = 4  # more would even out the end of a run, but each part reads a zip's whole index


def tasks_with_archives_cut(
    plan: Plan, images_per_task: int, tasks_at_once: int, launcher: ProcessLauncher
) -> Generator[Task, None, None]:
    """The plan's tasks, numbered again. An archive is cut only if it is a large share of the whole run."""
    part_bytes = max(images_per_task * ARCHIVED_IMAGE_BYTES, plan.total_bytes // (PARTS_A_SLOT * tasks_at_once))
    numbers = count()
    for task in plan.tasks(images_per_task):
        first_id = next(numbers)
        rest = replace(task, id=first_id, first_part=first_id)
        if task.count == 1 and task.size > 2 * part_bytes:
            for cut in _find_cuts(task.files[0], part_bytes, launcher):
                size = min(part_bytes, rest.size)
                yield replace(rest, size=size, span=Span(rest.span.start, cut))
                rest = replace(rest, id=next(numbers), size=rest.size - size, span=Span(cut))
        yield rest


def _find_cuts(file: File, part_bytes: int, launcher: ProcessLauncher) -> Iterator[int]:
    """The cuts come one at a time, so that work can begin at once.

    A worker process finds them, because walking a tar takes Python for each member. If that process dies, the rest of
    the archive is one part, and its task finds and records the cause.
    """
    with closing(launcher.start()) as process, suppress(ProcessDied):
        yield from process.iterate(_cuts_in_worker_process, file, part_bytes)


def _cuts_in_worker_process(parent: ParentProxy, file: File, part_bytes: int) -> Iterator[int]:
    return read.cuts(file, part_bytes, ParserGuard(Guard(parent.memory, fatal_files={})))
