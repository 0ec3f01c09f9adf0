"""What the report says of the catalog, counted a batch of parts at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.report.cards import with_depth
from stores import catalog, removals
from stores.catalog.reader import Catalog
from stores.keys import packed

COLUMNS = catalog.SCHEMA.names[: catalog.SCHEMA.names.index("retry")]
SAMPLES = 24
SAMPLE_DEPTH = 20_000_000  # archives are streamed, so the sample keeps to their first bytes
REPEATS = 8
EXAMPLES = 3  # files named for each reason
SIDES = (64, 224, 512, 1024, 2048, 4096)
BYTES = (10_000, 100_000, 1_000_000, 10_000_000)


class Counts:
    """Made by one pass over the catalog."""

    def __init__(self, now: Catalog) -> None:
        self._catalog = now
        self.stored = self.distinct = self.progressive = 0
        self.formats = Counter[str]()
        self.sides = np.zeros(len(SIDES) + 1, np.int64)
        self.sizes = np.zeros(len(BYTES) + 1, np.int64)
        self.repeats: dict[str, int] = {}  # the files of the commonest contents
        self.samples: list[str] = []  # the lowest hashes, which are a random choice, and the same one each time
        self._reasons: dict[str, Counter[str]] = defaultdict(Counter)  # by status
        self._examples: dict[tuple[str, str], list[dict]] = defaultdict(list)  # by status and reason
        for batch in now.batches():
            rows = with_depth(now.table(COLUMNS, batch))
            self._count_reasons(rows)
            self._count_pictures(stored := self._stored(rows))
            self._count_copies(stored, batch)

    def _stored(self, rows: pa.Table) -> pa.Table:
        rows = rows.filter(pc.equal(rows["status"], catalog.STORED))
        return rows.filter(~removals.among(rows["content_hash"], removals.read(self._catalog.root)))

    def _count_reasons(self, rows: pa.Table) -> None:
        for status in catalog.SET_ASIDE, catalog.IGNORED:
            some = rows.select(["source", "path", "reason"]).filter(pc.equal(rows["status"], status))
            for kind, count in catalog.reason_tally(some["reason"]).items():
                self._reasons[status][kind] += count
                if room := EXAMPLES - len(self._examples[status, kind]):
                    alike = pc.or_(pc.equal(some["reason"], kind), pc.starts_with(some["reason"], f"{kind}:"))
                    self._examples[status, kind] += some.filter(alike)[:room].to_pylist()

    def reasons(self, status: str) -> list[dict[str, Any]]:
        pairs = self._reasons[status].most_common()
        return [{"kind": kind, "count": count, "examples": self._examples[status, kind]} for kind, count in pairs]

    def _count_pictures(self, stored: pa.Table) -> None:
        self.stored += len(stored)
        self.progressive += pc.sum(stored["progressive"]).as_py() or 0
        self.formats.update(catalog.tally(stored["format"]))
        self.sides += _histogram(pc.max_element_wise(stored["width"], stored["height"]), SIDES)
        self.sizes += _histogram(stored["size"], BYTES)

    def _count_copies(self, stored: pa.Table, batch: list[str]) -> None:
        """A content is counted in the batch that has its oldest row."""
        index = self._catalog.index
        hashes = stored["content_hash"].unique()
        hits = index.find(packed(hashes))
        files = np.bincount(hits.queries, minlength=len(hashes))
        oldest = np.full(len(hashes), index.next_id)
        np.minimum.at(oldest, hits.queries, hits.files)
        self.distinct += int(np.isin(oldest, [index.files[part].id for part in batch]).sum())
        commonest = [row for row in np.argsort(-files, kind="stable")[:REPEATS] if files[row] > 1]
        self.repeats |= {hashes[row].as_py(): int(files[row]) for row in commonest}
        self.repeats = dict(sorted(self.repeats.items(), key=lambda pair: (-pair[1], pair[0]))[:REPEATS])
        if len(shallow := stored["content_hash"].filter(pc.less(stored["depth"], SAMPLE_DEPTH)).unique()):
            lowest = shallow.take(pc.bottom_k_unstable(shallow, SAMPLES)).to_pylist()
            self.samples = sorted({*self.samples, *lowest})[:SAMPLES]

    def rows_of(self, hashes: Sequence[str]) -> pa.Table:
        """The stored files with these contents, each with its `depth`."""

        def batches() -> Iterator[pa.Table]:
            now = self._catalog
            for batch in [[], *now.batches(now.parts_of(now.index.find(packed(hashes))))]:
                rows = with_depth(now.table(COLUMNS, batch))
                yield self._stored(rows.filter(pc.is_in(rows["content_hash"], pa.array(hashes, pa.string()))))

        return pa.concat_tables(batches())


def _histogram(column: pa.ChunkedArray, edges: tuple[int, ...]) -> np.ndarray:
    return np.bincount(np.searchsorted(edges, column.drop_null().to_numpy(), side="right"), minlength=len(edges) + 1)
