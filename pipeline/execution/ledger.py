"""The coordinator's books: finished tasks' rows go to the catalog, and into the run's counts."""

import time
from collections import Counter, defaultdict
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution import members, moves
from pipeline.execution.plan import Plan, is_past
from pipeline.execution.summary import Summary
from pipeline.inputs import metadata
from pipeline.items import RESULT, WHOLE, Task
from stores import FeatureStore, catalog, journal, manifest
from stores.catalog import parts
from stores.catalog.writer import CatalogWriter
from stores.names import holds

FLUSH_SECONDS = 10
FLUSH_ROWS = 250_000
ORIGINAL_CHANGED = {"status": catalog.SET_ASIDE, "reason": "could not be read: its original changed", "retry": True}


class Ledger:
    """A row reaches the catalog only when the features that it promises are written."""

    def __init__(self, store: FeatureStore, plan: Plan, summary: Summary, started: datetime) -> None:
        self._store, self._plan, self.summary, self._started = store, plan, summary, started
        self._writer: CatalogWriter | None = None
        self._written: list[str] = []  # catalog parts
        self._statuses, self._reasons = Counter(plan.unchanged), Counter[str]()
        self._finished: set[int] = set()  # tasks
        self._refused: dict[str, dict] = {}  # by hash, what became of content that could not be computed
        self._parts: dict[int, dict[int, pa.Table]] = defaultdict(dict)  # of unfinished archives, by first part
        self._last_parts: dict[int, int] = {}
        self._waiting: list[tuple[set[int], list[int], pa.Table]] = []  # the tasks it waits for, its own, its rows
        self._ready: list[tuple[list[int], pa.Table]] = []
        self._failing: set[str] = set()  # full paths
        self._flushed = time.monotonic()

    def add(self, task: Task, rows: pa.Table) -> None:
        self._finished.add(task.id)
        refused = pc.and_(rows["computed"], pc.not_equal(rows["status"], catalog.STORED))
        for row in rows.select(["content_hash", "status", "reason", "retry"]).filter(refused).to_pylist():
            self._refused[row["content_hash"]] = row

        # A copy's row says what became of its original. The whole task waits, as an archive's rows go in together.
        if by_task := self._with_other_parts(task, rows):
            whole = self._settled(by_task)
            self._waiting.append(({*whole["owner"].drop_null().unique().to_pylist()}, list(by_task), whole))
        waiting, self._waiting = self._waiting, []
        for owners, tasks, table in waiting:
            if owners <= self._finished:
                self._ready.append((tasks, table))
            else:
                self._waiting.append((owners, tasks, table))
        is_many = sum(len(table) for _, table in self._ready) >= FLUSH_ROWS
        if is_many or time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def _with_other_parts(self, task: Task, rows: pa.Table) -> dict[int, pa.Table]:
        """All the rows of the task's archive, by task, or none while a part of it is still to come."""
        if task.span == WHOLE:
            return {task.id: rows}
        found = self._parts[task.first_part]
        found[task.id] = rows
        if task.span.stop is None:
            self._last_parts[task.first_part] = task.id
        if task.first_part + len(found) - 1 != self._last_parts.get(task.first_part):
            return {}
        return self._parts.pop(task.first_part)

    def _settled(self, by_task: dict[int, pa.Table]) -> pa.Table:
        rows = pa.concat_tables([RESULT.empty_table(), *(by_task[task] for task in sorted(by_task))])
        rows = catalog.with_values(rows, True, metadata_stamp=metadata.stamp(self._plan.fields))
        return metadata.attach(members.settle(rows))

    def add_unfinished(self, by_task: dict[int, pa.Table]) -> None:
        """When a run is cut short: keep the rows of the pictures that it computed, wherever they are held up."""
        by_task = {task: rows for task, rows in by_task.items() if task not in self._finished}
        for found in self._parts.values():
            by_task = by_task | found
        rows = pa.concat_tables([self._settled(by_task), *(table for _, _, table in self._waiting)])
        self._parts.clear()
        self._waiting.clear()
        in_archive = pc.field("archive").is_valid()
        computed = pc.field("computed") & (pc.field("status") == catalog.STORED)
        rows = rows.filter(computed & (pc.field("fresh") | ~in_archive))
        rows = catalog.with_values(rows, True, metadata_stamp=None)  # its sidecars may not have been read
        # With its real stamp, one member would make the next run take the whole archive for done.
        self._ready.append(([], catalog.with_values(rows, pc.is_valid(rows["archive"]), stamp=0)))

    def flush(self) -> None:
        if self._ready:
            for name in manifest.recipes(self._store.root):
                self._store.feature_set(name).save_index()
            rows = self._settle_copies(pa.concat_tables(table for _, table in self._ready).combine_chunks())
            rows = catalog.with_values(rows, True, run=self.summary.run, first_seen=self._started)
            writer = self._take_writer()
            # A failure to read a file that is not news leaves its row as it was.
            writer.put(rows.filter(pc.or_(rows["fresh"], pc.invert(rows["retry"]))))
            self._commit(writer)
            ready, self._ready = self._ready, []
            self._count(rows)
            journal.drop_notes(self._store.root, {task for tasks, _ in ready for task in tasks})
        self._flushed = time.monotonic()
        self._total()

    def _take_writer(self) -> CatalogWriter:
        """`_commit` gives it back. One that an error or Ctrl-C left half-way through a change is never used again."""
        writer, self._writer = self._writer, None
        return writer or CatalogWriter(self._store.root)

    def _commit(self, writer: CatalogWriter) -> None:
        writer.commit()
        self._written += writer.written
        writer.written = []
        self._writer = writer

    def _settle_copies(self, rows: pa.Table) -> pa.Table:
        """A copy whose original did not get its features shares its fate."""
        copies = np.flatnonzero(pc.is_valid(rows["owner"]).to_numpy())
        hashes, features = rows["content_hash"].take(copies), rows["features"].take(copies)
        failed = np.zeros(len(copies), bool)
        for name in catalog.promised_sets(features):
            failed |= catalog.promises(features, name) & ~self._store.feature_set(name).has(hashes)
        pairs = zip(copies[failed].tolist(), hashes.filter(failed).to_pylist(), strict=True)
        fates = {row: self._refused.get(key, ORIGINAL_CHANGED) for row, key in pairs}
        for name in ("status", "reason", "retry", "features") if fates else ():
            rows = catalog.with_cells(rows, name, {row: fate.get(name) for row, fate in fates.items()})
        return rows

    def _count(self, rows: pa.Table) -> None:
        fresh, retry, computed = (rows[name].to_numpy() for name in ("fresh", "retry", "computed"))
        stored, set_aside = (pc.equal(rows["status"], name).to_numpy() for name in (catalog.STORED, catalog.SET_ASIDE))
        self._statuses.update(catalog.tally(rows["status"]))
        self._reasons.update(catalog.reason_tally(rows["reason"].filter(set_aside)))
        self._failing.update(catalog.full_paths(rows.filter(retry)).to_pylist())
        self.summary.new += int((fresh & (stored | set_aside)).sum())
        self.summary.new_set_aside += int((fresh & set_aside).sum())
        self.summary.computed += int((computed & stored).sum())
        self.summary.bad_sidecars += int(catalog.has_reason(rows, metadata.UNREADABLE).to_numpy().sum())
        self.summary.to_retry += int(retry.sum())

    def _total(self) -> None:
        summary = self.summary
        summary.seen, summary.unchanged = self._statuses.total(), self._plan.unchanged.total()
        summary.stored, summary.set_aside = self._statuses[catalog.STORED], self._statuses[catalog.SET_ASIDE]
        summary.ignored, summary.reasons = self._statuses[catalog.IGNORED], dict(self._reasons.most_common())

    def finish(self, sources: list[str]) -> None:
        assert not self._waiting and not self._parts, "a task was never run"
        self.flush()
        writer = self._take_writer()
        moves.adopt(writer, self._plan.outer_sources)
        run = self.summary.run
        self.summary.moved = moves.follow(
            writer, [name for name, part in writer.parts.items() if part.runs.get(run)], run
        )
        for name, part in list(writer.parts.items()):
            if part.unread and any(holds(source, part.source) or holds(part.source, source) for source in sources):
                self._drop_past_failures(writer, name, sources)
        writer.merge_small([*self._written, *writer.written])
        self._commit(writer)

    def _drop_past_failures(self, writer: CatalogWriter, part: str, sources: list[str]) -> None:
        """Rows of files that could not be read, and that this run found readable or gone."""
        rows = writer.read(part)
        places = np.flatnonzero(parts.is_unread(rows).to_numpy())
        unread = rows.take(places)
        past = np.zeros(len(rows), bool)
        paths, files = catalog.full_paths(unread).to_pylist(), catalog.full_files(unread).to_pylist()
        for place, path, file in zip(places, paths, files, strict=True):
            was_looked_for = any(holds(source, path) for source in sources)
            past[place] = path not in self._failing and (
                file in self._plan.retried or (was_looked_for and is_past(path))
            )
        if past.any():  # a path that once held a picture keeps its row, for `remove` to find
            rows = catalog.with_values(rows, past, retry=False)
            writer.replace(part, rows.filter(~past | pc.is_valid(rows["earlier"]).to_numpy()))
