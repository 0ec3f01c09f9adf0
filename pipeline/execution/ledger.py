"""Writing finished tasks' rows to the catalog. A row is written only after the features that it names."""

import time
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution.plan import Plan
from pipeline.execution.recording import moved_files
from pipeline.execution.recording.counts import RowCounter
from pipeline.execution.recording.failed_reads import drop_outdated_failures
from pipeline.execution.recording.pending_rows import PendingRows, TaskRows
from pipeline.execution.summary import Summary
from pipeline.items import Task
from stores import FeatureStore, catalog, journal, manifest
from stores.catalog.writer import CatalogWriter

FLUSH_SECONDS = 10
FLUSH_ROWS = 250_000
ORIGINAL_CHANGED = {"status": catalog.SET_ASIDE, "reason": "could not be read: its original changed", "retry": True}


class RowRecorder:
    """Collects the rows of a run's tasks, and commits them to the catalog every few seconds."""

    def __init__(self, store: FeatureStore, plan: Plan, summary: Summary, started: datetime) -> None:
        self._store = store
        self._plan = plan
        self._summary = summary
        self._started = started
        self._counter = RowCounter(summary, plan.unchanged)
        self._pending = PendingRows(plan.fields)
        self._ready: list[TaskRows] = []  # for the next flush
        self._last_flush = time.monotonic()
        self._writer: CatalogWriter | None = None
        self._written_parts: list[str] = []
        self._failed_originals: dict[str, dict] = {}  # by hash, the outcome of each picture that could not be computed
        self._failed_paths: set[str] = set()  # full paths that this run marked for retry

    def add(self, task: Task, rows: pa.Table) -> None:
        has_failed = pc.and_(rows["computed"], pc.not_equal(rows["status"], catalog.STORED))
        for row in rows.select(["content_hash", "status", "reason", "retry"]).filter(has_failed).to_pylist():
            self._failed_originals[row["content_hash"]] = row
        self._ready += self._pending.add(task, rows)
        ready_rows = sum(len(ready.rows) for ready in self._ready)
        if ready_rows >= FLUSH_ROWS or time.monotonic() - self._last_flush > FLUSH_SECONDS:
            self.flush()

    def add_unfinished(self, rows_by_task: dict[int, pa.Table]) -> None:
        """When a run is cut short, keep the rows of the pictures that it did compute."""
        self._ready.append(TaskRows(tasks=[], rows=self._pending.salvage(rows_by_task)))

    def flush(self) -> None:
        if self._ready:
            rows = self._commit_ready_rows()
            committed, self._ready = self._ready, []
            self._counter.add(rows)
            self._failed_paths.update(catalog.full_paths(rows.filter(rows["retry"])).to_pylist())
            journal.drop_notes(self._store.root, {task for ready in committed for task in ready.tasks})
        self._last_flush = time.monotonic()

    def finish(self, sources: list[str]) -> None:
        """Commit the last rows, and bring the catalog's older rows into line with what this run found."""
        assert self._pending.is_empty(), "a task was never run"
        self.flush()
        writer = self._take_writer()
        moved_files.move_to_outer_sources(writer, self._plan.outer_sources)
        run = self._summary.run
        parts_of_run = [name for name, part in writer.parts.items() if part.runs.get(run)]
        self._summary.moved = moved_files.follow_moves(writer, parts_of_run, run)
        drop_outdated_failures(writer, sources, self._plan.retried, self._failed_paths)
        writer.merge_small([*self._written_parts, *writer.written])
        self._commit(writer)

    def _commit_ready_rows(self) -> pa.Table:
        for name in manifest.recipes(self._store.root):
            self._store.feature_set(name).save_index()
        rows = pa.concat_tables(ready.rows for ready in self._ready).combine_chunks()
        rows = self._fail_copies_of_failed_originals(rows)
        rows = catalog.with_values(rows, True, run=self._summary.run, first_seen=self._started)
        # If an unchanged file cannot be read this time, it keeps the row that it had.
        keeps_old_row = pc.and_(pc.invert(rows["fresh"]), rows["retry"])
        writer = self._take_writer()
        writer.put(rows.filter(pc.invert(keeps_old_row)))
        self._commit(writer)
        return rows

    def _fail_copies_of_failed_originals(self, rows: pa.Table) -> pa.Table:
        """A copy is never decoded. If its original got no features, the copy takes the original's outcome."""
        copies = np.flatnonzero(pc.is_valid(rows["owner"]).to_numpy())
        hashes = rows["content_hash"].take(copies)
        features = rows["features"].take(copies)
        lacks_features = np.zeros(len(copies), bool)
        for name in catalog.promised_sets(features):
            lacks_features |= catalog.promises(features, name) & ~self._store.feature_set(name).has(hashes)
        if not lacks_features.any():
            return rows

        failed_copies = zip(copies[lacks_features].tolist(), hashes.filter(lacks_features).to_pylist(), strict=True)
        outcomes = {row: self._failed_originals.get(key, ORIGINAL_CHANGED) for row, key in failed_copies}
        for column in ("status", "reason", "retry", "features"):
            rows = catalog.with_cells(rows, column, {row: outcome.get(column) for row, outcome in outcomes.items()})
        return rows

    def _take_writer(self) -> CatalogWriter:
        """Only `_commit` puts the writer back, so one that an error or Ctrl-C left mid-change is never used again."""
        writer, self._writer = self._writer, None
        return writer or CatalogWriter(self._store.root)

    def _commit(self, writer: CatalogWriter) -> None:
        writer.commit()
        self._written_parts += writer.written
        writer.written = []
        self._writer = writer
