"""What the report says of the catalog, counted a batch of parts at a time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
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
    """The totals, histograms and chosen images of a report. Making one takes one pass over the catalog."""

    def __init__(self, files: Catalog) -> None:
        self._catalog = files
        self.stored = 0  # files
        self.distinct = 0  # contents
        self.progressive = 0
        self.formats = Counter[str]()
        self.sides = np.zeros(len(SIDES) + 1, np.int64)
        self.sizes = np.zeros(len(BYTES) + 1, np.int64)
        self.repeats: dict[str, int] = {}  # the number of files of each of the commonest contents
        self.samples: list[str] = []  # the lowest hashes, which are a random choice, and the same one each time
        self._reasons: dict[str, Counter[str]] = defaultdict(Counter)  # by status
        self._examples: dict[tuple[str, str], list[dict]] = defaultdict(list)  # by status and reason
        for parts in files.batches():
            rows = with_depth(files.table(COLUMNS, parts))
            self._count_reasons(rows, catalog.SET_ASIDE)
            self._count_reasons(rows, catalog.IGNORED)
            stored = self._stored(rows)
            self._count_pictures(stored)
            self._count_copies(stored, parts)
            self._take_samples(stored)

    def reasons(self, status: str) -> list[dict[str, Any]]:
        """Why files have this status, commonest first."""
        pairs = self._reasons[status].most_common()
        return [{"kind": kind, "count": count, "examples": self._examples[status, kind]} for kind, count in pairs]

    def rows_of(self, hashes: Sequence[str]) -> pa.Table:
        """The stored files with these contents, each with its `depth`."""
        wanted = pa.array(hashes, pa.string())
        holding = self._catalog.parts_of(self._catalog.index.find(packed(hashes)))
        found = []
        for parts in [[], *self._catalog.batches(holding)]:  # the empty batch gives the columns if no row is found
            rows = with_depth(self._catalog.table(COLUMNS, parts))
            found.append(self._stored(rows.filter(pc.is_in(rows["content_hash"], wanted))))
        return pa.concat_tables(found)

    def _stored(self, rows: pa.Table) -> pa.Table:
        rows = rows.filter(pc.equal(rows["status"], catalog.STORED))
        return rows.filter(~removals.among(rows["content_hash"], removals.read(self._catalog.root)))

    def _count_reasons(self, rows: pa.Table, status: str) -> None:
        rows = rows.select(["source", "path", "reason"]).filter(pc.equal(rows["status"], status))
        for kind, count in catalog.reason_tally(rows["reason"]).items():
            self._reasons[status][kind] += count
            examples = self._examples[status, kind]
            if len(examples) < EXAMPLES:
                of_kind = pc.or_(pc.equal(rows["reason"], kind), pc.starts_with(rows["reason"], f"{kind}:"))
                examples += rows.filter(of_kind)[: EXAMPLES - len(examples)].to_pylist()

    def _count_pictures(self, stored: pa.Table) -> None:
        self.stored += len(stored)
        self.progressive += pc.sum(stored["progressive"]).as_py() or 0
        self.formats.update(catalog.tally(stored["format"]))
        self.sides += _histogram(pc.max_element_wise(stored["width"], stored["height"]), SIDES)
        self.sizes += _histogram(stored["size"], BYTES)

    def _count_copies(self, stored: pa.Table, parts: list[str]) -> None:
        index = self._catalog.index
        hashes = stored["content_hash"].unique()
        hits = index.find(packed(hashes))

        # A content may be in several batches. It is counted in the one that has its oldest row.
        oldest_part = np.full(len(hashes), index.next_id)
        np.minimum.at(oldest_part, hits.queries, hits.files)
        self.distinct += int(np.isin(oldest_part, [index.files[part].id for part in parts]).sum())

        copies = np.bincount(hits.queries, minlength=len(hashes))
        commonest = np.argsort(-copies, kind="stable")[:REPEATS]
        repeats = self.repeats | {hashes[row].as_py(): int(copies[row]) for row in commonest if copies[row] > 1}
        kept = sorted(repeats, key=lambda key: (-repeats[key], key))[:REPEATS]
        self.repeats = {key: repeats[key] for key in kept}

    def _take_samples(self, stored: pa.Table) -> None:
        quick_to_read = stored["content_hash"].filter(pc.less(stored["depth"], SAMPLE_DEPTH)).unique()
        if len(quick_to_read):
            lowest = quick_to_read.take(pc.bottom_k_unstable(quick_to_read, SAMPLES)).to_pylist()
            self.samples = sorted({*self.samples, *lowest})[:SAMPLES]


def _histogram(column: pa.ChunkedArray, edges: tuple[int, ...]) -> np.ndarray:
    return np.bincount(np.searchsorted(edges, column.drop_null().to_numpy(), side="right"), minlength=len(edges) + 1)
