"""Counting a run's catalog rows into its summary."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution.summary import Summary
from pipeline.inputs import metadata
from stores import catalog


class RowCounter:
    """Keeps a Summary's counts up to date with the rows that have been committed."""

    def __init__(self, summary: Summary, unchanged: Counter[str]) -> None:
        """`unchanged` has the rows of the skipped files, by status."""
        self._summary = summary
        self._reasons = Counter[str]()
        summary.unchanged = unchanged.total()
        self._add_statuses(unchanged)

    def add(self, rows: pa.Table) -> None:
        is_fresh = rows["fresh"].to_numpy()
        is_stored = pc.equal(rows["status"], catalog.STORED).to_numpy()
        is_set_aside = pc.equal(rows["status"], catalog.SET_ASIDE).to_numpy()
        self._add_statuses(Counter(catalog.tally(rows["status"])))
        self._reasons.update(catalog.reason_tally(rows["reason"].filter(is_set_aside)))

        summary = self._summary
        summary.reasons = dict(self._reasons.most_common())
        summary.new += int((is_fresh & (is_stored | is_set_aside)).sum())
        summary.new_set_aside += int((is_fresh & is_set_aside).sum())
        summary.computed += int((rows["computed"].to_numpy() & is_stored).sum())
        summary.bad_sidecars += int(catalog.has_reason(rows, metadata.UNREADABLE).to_numpy().sum())
        summary.to_retry += int(rows["retry"].to_numpy().sum())

    def _add_statuses(self, statuses: Counter[str]) -> None:
        self._summary.seen += statuses.total()
        self._summary.stored += statuses[catalog.STORED]
        self._summary.set_aside += statuses[catalog.SET_ASIDE]
        self._summary.ignored += statuses[catalog.IGNORED]
