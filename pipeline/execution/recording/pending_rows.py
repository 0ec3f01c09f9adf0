"""Holding a task's rows back until the other tasks that they depend on have finished."""

from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution.recording import archive_rows
from pipeline.inputs import metadata
from pipeline.items import WHOLE, Task, concat_results
from stores import catalog


class TaskRows(NamedTuple):
    """Rows that go into the catalog together: those of one task, or of all the tasks of one archive."""

    tasks: list[int]
    rows: pa.Table
    owners: frozenset[int] = frozenset()  # the tasks that compute the originals of the copies among them


class PendingRows:
    """Takes finished tasks' rows, and gives them back when they can go into the catalog.

    The parts of an archive wait for one another, because one row with the archive's stamp makes a rerun skip all of it.
    The rows of a task with copies wait for the tasks that compute the originals.
    """

    def __init__(self, fields: tuple[str, ...]) -> None:
        self._metadata_stamp = metadata.stamp(fields)
        self._finished_tasks: set[int] = set()
        # These two are keyed by the id of an archive's first task.
        self._archive_parts: dict[int, dict[int, pa.Table]] = defaultdict(dict)  # each has rows by task
        self._part_counts: dict[int, int] = {}  # known once the archive's last part has finished
        self._waiting_for_owners: list[TaskRows] = []

    def is_empty(self) -> bool:
        return not self._archive_parts and not self._waiting_for_owners

    def add(self, task: Task, rows: pa.Table) -> list[TaskRows]:
        """Returns all the rows that have now stopped waiting."""
        self._finished_tasks.add(task.id)
        rows_by_task = {task.id: rows} if task.span == WHOLE else self._add_archive_part(task, rows)
        if rows_by_task:
            joined = self._join(rows_by_task)
            owners = frozenset(joined["owner"].drop_null().unique().to_pylist())
            self._waiting_for_owners.append(TaskRows(list(rows_by_task), joined, owners))

        waiting = self._waiting_for_owners
        self._waiting_for_owners = [entry for entry in waiting if not entry.owners <= self._finished_tasks]
        return [entry for entry in waiting if entry.owners <= self._finished_tasks]

    def salvage(self, unfinished: dict[int, pa.Table]) -> pa.Table:
        """Stop waiting, and return the computed pictures' rows, both from here and from these unfinished tasks."""
        rows_by_task = {task: rows for task, rows in unfinished.items() if task not in self._finished_tasks}
        for parts in self._archive_parts.values():
            rows_by_task |= parts
        rows = pa.concat_tables([self._join(rows_by_task), *(entry.rows for entry in self._waiting_for_owners)])
        self._archive_parts.clear()
        self._waiting_for_owners.clear()

        # Masks, because a filter by `pc.field` prints a warning for each unaligned buffer that Dask has delivered.
        was_computed = pc.and_(rows["computed"], pc.equal(rows["status"], catalog.STORED))
        keeps_old_rows = pc.and_not(pc.is_valid(rows["archive"]), rows["fresh"])  # as an unchanged archive does
        rows = rows.filter(pc.and_not(was_computed, keeps_old_rows))
        rows = catalog.with_values(rows, True, metadata_stamp=None)  # their sidecars may not have been read
        # With its real stamp, one member would make the next run skip the whole archive.
        return catalog.with_values(rows, pc.is_valid(rows["archive"]), stamp=0)

    def _add_archive_part(self, task: Task, rows: pa.Table) -> dict[int, pa.Table]:
        """Returns all the archive's rows by task, or nothing while a part is still to come."""
        parts = self._archive_parts[task.first_part]
        parts[task.id] = rows
        if task.span.stop is None:
            self._part_counts[task.first_part] = task.id - task.first_part + 1
        if len(parts) != self._part_counts.get(task.first_part):
            return {}
        return self._archive_parts.pop(task.first_part)

    def _join(self, rows_by_task: dict[int, pa.Table]) -> pa.Table:
        """One table, in which archives' names and links are resolved and pictures have their sidecars' metadata."""
        rows = concat_results([rows_by_task[task] for task in sorted(rows_by_task)])
        rows = catalog.with_values(rows, True, metadata_stamp=self._metadata_stamp)
        return metadata.attach(archive_rows.resolve_names_and_links(rows))
