"""Reading the catalog as it stood at one moment."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import index, parquet
from stores.batches import batched
from stores.catalog import columns, entries, format1, metadata, parts, row_blocks
from stores.catalog.columns import SCHEMA, Column
from stores.catalog.parts import Part
from stores.errors import Absent, Busy, damaged
from stores.files import gone_as_missing, read_json_gz, version_of
from stores.index import Hits, Index, NewFile, grouped
from stores.keys import Hashes, packed
from stores.names import full_path

T = TypeVar("T")
ROWS_AT_ONCE = 250_000  # that a pass over the whole catalog holds
ATTEMPTS = 20  # of a read whose parts a writer keeps replacing


class Match(NamedTuple):
    """What a lookup gives of a row."""

    content_hash: str | None
    status: str
    reason: str | None
    path: str  # in full; the hash itself for a content that no file holds any more
    source: str | None = None
    earlier: str | None = None


class Catalog:
    """The parts that were listed when it was opened. Reading one that a writer has since replaced is an error
    that `retrying` deals with."""

    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / parts.FOLDER
        self.parts: dict[str, Part] = {}
        self._in_memory: dict[str, pa.Table] = {}  # a format 1 catalog, as the parts that a migration would write
        while True:
            self.version = self._version()
            try:
                return self._load()
            except FileNotFoundError:
                if self.is_current():
                    raise damaged(self.folder, "it, or its list of parts, is missing") from None

    def _version(self) -> object:
        return version_of(self.folder / parts.LIST) or format1.part_names(self.folder)

    def is_current(self) -> bool:
        return self._version() == self.version

    def _load(self) -> None:
        if version_of(self.folder / parts.LIST) is None and (names := format1.part_names(self.folder)):
            tables = parts.split(format1.read(self.folder, names))
            self._in_memory = {f"in memory {number}": rows for number, rows in enumerate(tables)}
            self.parts = {name: parts.summarise(name, rows, 0) for name, rows in self._in_memory.items()}
        else:
            with gone_as_missing():
                self.parts = {part.name: part for part in map(Part._make, read_json_gz(self.folder / parts.LIST))}

    def retrying(self, job: Callable[["Catalog"], T]) -> T:
        """Call `job`, and call it again with the catalog as it is now if a writer has taken something from under it."""
        catalog = self
        for _ in range(ATTEMPTS):
            try:
                return job(catalog)
            except (FileNotFoundError, Absent):
                if catalog.is_current():
                    raise
                catalog = Catalog(self.root)
        raise Busy(f"Another pool5 command keeps changing {self.root}. Run this one again when it has ended.")

    @property
    def sources(self) -> list[str]:
        return sorted({part.source for part in self.parts.values() if part.rows})

    @property
    def metadata_fields(self) -> dict[str, str]:
        """The kind of each further field of the crawl."""
        return metadata.common_kinds(pair for part in self.parts.values() for pair in part.metadata.items())

    def total(self, counts_of: Callable[[Part], dict[str, int]]) -> dict[str, int]:
        """A count that each part's summary has, summed, commonest first."""
        total = Counter[str]()
        for part in self.parts.values():
            total.update(counts_of(part))
        return dict(total.most_common())

    def read(self, part: str, names: Sequence[str] = SCHEMA.names) -> pa.Table:
        if part in self._in_memory:
            return self._in_memory[part].select(names)
        try:
            return parquet.read(self.folder / part, names).select(names)
        except FileNotFoundError:
            if self.is_current():
                raise damaged(self.folder / part, "it is missing") from None
            raise

    def table(self, names: Sequence[str] = SCHEMA.names, of_parts: Iterable[str] | None = None) -> pa.Table:
        tables = [self.read(part, names) for part in (self.parts if of_parts is None else of_parts)]
        return pa.concat_tables(tables) if tables else SCHEMA.empty_table().select(names)

    def batches(self, of_parts: Iterable[str] | None = None) -> Iterator[list[str]]:
        """The parts, or these, in groups that fit in memory."""
        names = list(self.parts if of_parts is None else of_parts)
        return batched(names, lambda name: self.parts[name].rows, ROWS_AT_ONCE)

    @cached_property
    def index(self) -> Index:
        return self._indexed(Index.load(self.root / index.FOLDER / parts.FOLDER))

    def _indexed(self, known: Index, may_save: bool = False) -> Index:
        """The index with exactly this catalog's parts."""
        new = (self._entries(name) for name in self.parts if name not in known.files)
        return known.without(set(known.files).difference(self.parts)).with_files(new, may_save)

    def _entries(self, part: str) -> NewFile:
        return NewFile(part, self.parts[part].size, *entries.of_part(self.read(part, entries.COLUMNS)))

    def parts_of(self, hits: Hits) -> list[str]:
        """Oldest first."""
        return [self.index.files.name_of(file) for file in np.unique(hits.files).tolist()]

    def matches(self, hits: Hits, queries: int) -> list[list[Match]]:
        """The rows that each query hit, oldest first."""
        found: list[list[Match]] = [[] for _ in range(queries)]
        for file, places in grouped(hits.files):
            part = self.parts[self.index.files.name_of(file)]
            pairs = sorted(set(zip(hits.rows[places].tolist(), hits.queries[places].tolist(), strict=True)))
            rows = self._rows(part, [row for row, _ in pairs])
            for (_, query), (path, content, status, reason, earlier) in zip(pairs, rows, strict=True):
                found[query].append(Match(content, status, reason, full_path(part.source, path), part.source, earlier))
        return found

    def _rows(self, part: Part, rows: list[int]) -> Iterable[tuple]:
        is_few = len(rows) <= max(1, part.rows // row_blocks.BLOCK_ROWS // 4)
        if is_few and (found := row_blocks.read(row_blocks.path_of(self.root, part.name), rows)):
            return found
        table = self.read(part.name, row_blocks.COLUMNS).take(rows)
        return zip(*(column.to_pylist() for column in table.columns), strict=True)

    def holding(self, hashes: Sequence[str]) -> list[list[Match]]:
        """The rows that have each of these distinct contents now."""
        return self.matches(self.index.find(packed(hashes)), len(hashes))

    def names(self, hashes: Hashes) -> np.ndarray:
        """Which contents some path holds or once held."""
        named = self.index.has(packed(hashes))
        named[~named] = self.index.has(entries.earlier_keys(hashes)[~named])
        return named

    def parts_with(self, full_paths: Column) -> list[str]:
        """The parts that may have rows of these distinct files or archives."""
        return self.parts_of(self.index.find(entries.path_keys(full_paths)))

    def of_files(self, full_paths: Column, names: Sequence[str]) -> Iterator[pa.Table]:
        """The rows of these files, and of the members of those that are archives, in batches."""
        wanted = pc.unique(full_paths).cast(pa.string())
        for batch in self.batches(self.parts_with(wanted)):
            rows = self.table(list(dict.fromkeys(["source", "path", "archive", *names])), batch)
            yield rows.filter(pc.is_in(columns.full_files(rows), wanted))
