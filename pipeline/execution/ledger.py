"""The coordinator's books: finished tasks' rows go to the catalog, and into the run's counts."""

import time
from collections import Counter, defaultdict
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution import members
from pipeline.execution.plan import Plan
from pipeline.execution.summary import Summary
from pipeline.items import RESULT, WHOLE, Task
from stores import catalog
from stores.keys import KeyIndex, as_keys

FLUSH_SECONDS = 10


class Ledger:
    """A row reaches the catalog only when the features that it promises are written."""

    def __init__(self, root: Path, plan: Plan, summary: Summary) -> None:
        self._root, self._plan, self.summary = root, plan, summary
        self._statuses, self._reasons = Counter(plan.unchanged), Counter[str]()
        self._stored: dict[int, KeyIndex] = {}  # by finished task, the hashes whose features it vouches for
        self._refused: dict[str, dict] = {}  # by hash, what became of content that could not be computed
        self._parts: dict[int, dict[int, pa.Table]] = defaultdict(dict)  # of unfinished archives, by first part
        self._last_parts: dict[int, int] = {}
        self._waiting: list[tuple[set[int], pa.Table]] = []
        self._ready: list[pa.Table] = []
        self._failing: set[tuple[str, str]] = set()
        self._flushed = time.monotonic()

    def add(self, task: Task, rows: pa.Table) -> None:
        own = rows.filter(pc.and_(pc.is_null(rows["owner"]), pc.is_valid(rows["content_hash"])))
        stored = pc.equal(own["status"], catalog.STORED)
        self._stored[task.id] = KeyIndex(as_keys(own["content_hash"].filter(stored)))
        if not pc.all(stored, min_count=0).as_py():
            for row in own.filter(pc.invert(stored)).select(["content_hash", "status", "reason", "retry"]).to_pylist():
                self._refused[row["content_hash"]] = row

        # A copy's row says what became of its original. The whole task waits, as an archive's rows go in together.
        if (whole := self._with_other_parts(task, rows)) is not None:
            self._waiting.append(({*whole["owner"].drop_null().unique().to_pylist()}, members.settle(whole)))
        waiting, self._waiting = self._waiting, []
        for owners, table in waiting:
            if owners <= self._stored.keys():
                self._ready.append(self._settle_copies(table) if owners else table)
            else:
                self._waiting.append((owners, table))
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def _with_other_parts(self, task: Task, rows: pa.Table) -> pa.Table | None:
        """All the rows of the task's archive, in order, or None while a part of it is still to come."""
        if task.span == WHOLE:
            return rows
        parts = self._parts[task.first_part]
        parts[task.id] = rows
        if task.span.stop is None:
            self._last_parts[task.first_part] = task.id
        if task.first_part + len(parts) - 1 != self._last_parts.get(task.first_part):
            return None
        del self._parts[task.first_part]
        return pa.concat_tables(parts[number] for number in sorted(parts))

    def add_unfinished(self, by_task: dict[int, pa.Table]) -> None:
        """When a run is cut short: keep the rows of the pictures that it computed, wherever they are held up."""
        by_task = {task: rows for task, rows in by_task.items() if task not in self._stored}
        for parts in self._parts.values():
            by_task = by_task | parts
        rows = members.settle(pa.concat_tables([RESULT.empty_table(), *(by_task[task] for task in sorted(by_task))]))
        rows = pa.concat_tables([rows, *(table for _, table in self._waiting)])
        self._parts.clear()
        self._waiting.clear()
        in_archive = pc.field("archive").is_valid()
        computed = pc.field("computed") & (pc.field("status") == catalog.STORED)
        rows = rows.filter(computed & (pc.field("fresh") | ~in_archive))
        # With its real stamp, one member would make the next run take the whole archive for done.
        self._ready.append(catalog.with_values(rows, pc.is_valid(rows["archive"]), stamp=0))

    def _settle_copies(self, table: pa.Table) -> pa.Table:
        copies = defaultdict(list)
        for place, (value, owner) in enumerate(
            zip(table["content_hash"].to_pylist(), table["owner"].to_pylist(), strict=True)
        ):
            if owner is not None:
                copies[owner].append((place, value))
        failed: list[tuple[int, str]] = []
        for owner, some in copies.items():
            failed += compress(some, ~self._stored[owner].has([value for _, value in some]))
        if not failed:
            return table
        gone = {"status": catalog.SET_ASIDE, "reason": "could not be read: its original changed", "retry": True}
        rows = table.to_pylist()
        for place, value in failed:
            rows[place] |= {**self._refused.get(value, gone), "features": None}
        return pa.Table.from_pylist(rows, RESULT)

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if self._ready:
            self._append_ready()
        self._count()

    def _append_ready(self) -> None:
        rows, self._ready = pa.concat_tables(self._ready).combine_chunks(), []
        fresh, retry, computed = (rows[name].to_numpy() for name in ("fresh", "retry", "computed"))
        stored, set_aside = (pc.equal(rows["status"], name).to_numpy() for name in (catalog.STORED, catalog.SET_ASIDE))
        self._statuses.update(catalog.tally(rows["status"]))
        self._reasons.update(catalog.reason_tally(rows["reason"].filter(set_aside)))
        self._failing.update(zip(*(rows[name].filter(retry).to_pylist() for name in ("source", "path")), strict=True))
        self.summary.new += int((fresh & (stored | set_aside)).sum())
        self.summary.new_set_aside += int((fresh & set_aside).sum())
        self.summary.computed += int((computed & stored).sum())
        self.summary.to_retry += int(retry.sum())
        # A failure to read a file that is not news leaves its row as it was.
        if (news := fresh | ~retry).any():
            catalog.append(self._root, rows.select(catalog.SCHEMA.names).filter(news))

    def finish(self) -> None:
        assert not self._waiting and not self._parts, "a task was never run"
        self.flush()
        stale = self._plan.retries - self._failing
        if stale or not catalog.is_folded(self._root):
            table = catalog.read(self._root)
            places = np.flatnonzero(table["retry"].to_numpy())
            names = zip(*(table[name].take(places).to_pylist() for name in ("source", "path")), strict=True)
            past = np.zeros(len(table), bool)
            past[places[np.array([name in stale for name in names], bool)]] = True
            if past.any():  # a path that once held a picture keeps its row, for `remove` to find
                table = catalog.with_values(table, past, retry=False)
                table = table.filter(~past | pc.is_valid(table["earlier"]).to_numpy())
            catalog.rewrite(self._root, table)

    def _count(self) -> None:
        summary = self.summary
        summary.seen, summary.unchanged = self._statuses.total(), self._plan.unchanged.total()
        summary.stored, summary.set_aside = self._statuses[catalog.STORED], self._statuses[catalog.SET_ASIDE]
        summary.ignored, summary.reasons = self._statuses[catalog.IGNORED], dict(self._reasons.most_common())
