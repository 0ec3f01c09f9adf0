"""Reads the catalog as it stood at one moment."""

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
from stores.files import read_json_gz, stale_as_missing, version_of
from stores.index import Hits, Index, NewFile, grouped
from stores.keys import Hashes, packed
from stores.names import full_path

T = TypeVar("T")
ROWS_AT_ONCE = 250_000  # that a pass over the whole catalog holds
ATTEMPTS = 20  # of a read whose parts a writer keeps replacing


class Match(NamedTuple):
    """The fields of a catalog row that a lookup returns."""

    content_hash: str | None
    status: str
    reason: str | None
    path: str  # in full; the hash itself for a content that no file holds any more
    source: str | None = None
    earlier: str | None = None


class Catalog:
    """A snapshot of the catalog: the parts that were listed when it was opened.

    Reading a part that a writer has since replaced raises FileNotFoundError, which `retrying` handles.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / parts.FOLDER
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
        has_list = version_of(self.folder / parts.LIST) is not None
        format1_parts = [] if has_list else format1.part_names(self.folder)
        if format1_parts:
            tables = parts.split(format1.read(self.folder, format1_parts))
            self._in_memory = {f"in memory {number}": rows for number, rows in enumerate(tables)}
            self.parts = {name: parts.summarise(name, rows, 0) for name, rows in self._in_memory.items()}
        else:
            with stale_as_missing():
                listed = [Part(*fields) for fields in read_json_gz(self.folder / parts.LIST)]
            self.parts = {part.name: part for part in listed}

    def retrying(self, job: Callable[["Catalog"], T]) -> T:
        """Call `job`, and call it again with a new snapshot if a writer has deleted a part or a row that it needed."""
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
        """The kind of each `--metadata` field."""
        return metadata.common_kinds(pair for part in self.parts.values() for pair in part.metadata.items())

    def total(self, counts_of: Callable[[Part], dict[str, int]]) -> dict[str, int]:
        """Add up a tally that each part's summary has. The commonest comes first."""
        total = Counter[str]()
        for part in self.parts.values():
            total.update(counts_of(part))
        return dict(total.most_common())

    def read(self, part: str, names: Sequence[str] = SCHEMA.names) -> pa.Table:
        """These columns of one part."""
        if part in self._in_memory:
            return self._in_memory[part].select(names)
        try:
            return parquet.read(self.folder / part, names).select(names)
        except FileNotFoundError:
            if self.is_current():
                raise damaged(self.folder / part, "it is missing") from None
            raise

    def table(self, names: Sequence[str] = SCHEMA.names, of_parts: Iterable[str] | None = None) -> pa.Table:
        """These columns of all the parts, or of these."""
        tables = [self.read(part, names) for part in (self.parts if of_parts is None else of_parts)]
        return pa.concat_tables(tables) if tables else SCHEMA.empty_table().select(names)

    def batches(self, of_parts: Iterable[str] | None = None) -> Iterator[list[str]]:
        """The parts, or these, in groups that fit in memory."""
        names = list(self.parts if of_parts is None else of_parts)
        return batched(names, lambda name: self.parts[name].rows, ROWS_AT_ONCE)

    @cached_property
    def index(self) -> Index:
        return self._index_of_parts(Index.load(self.root / index.FOLDER / parts.FOLDER))

    def _index_of_parts(self, known: Index, may_save: bool = False) -> Index:
        """Change an index so that it has exactly this snapshot's parts."""
        outdated = set(known.files).difference(self.parts)
        new = (self._entries(name) for name in self.parts if name not in known.files)
        return known.without(outdated).with_files(new, may_save)

    def _entries(self, part: str) -> NewFile:
        keys, rows = entries.of_part(self.read(part, entries.COLUMNS))
        return NewFile(part, self.parts[part].size, keys, rows)

    def parts_of(self, hits: Hits) -> list[str]:
        """The names of the parts that these hits are in, oldest first."""
        return [self.index.files.name_of(file) for file in np.unique(hits.files).tolist()]

    def matches(self, hits: Hits, queries: int) -> list[list[Match]]:
        """For each of so many queries, the rows that it hit, oldest first."""
        found: list[list[Match]] = [[] for _ in range(queries)]
        for file, places in grouped(hits.files):
            part = self.parts[self.index.files.name_of(file)]
            rows_and_queries = sorted(set(zip(hits.rows[places].tolist(), hits.queries[places].tolist(), strict=True)))
            values = self._lookup_columns(part, [row for row, _ in rows_and_queries])
            for (_, query), (path, key, status, reason, earlier) in zip(rows_and_queries, values, strict=True):
                found[query].append(Match(key, status, reason, full_path(part.source, path), part.source, earlier))
        return found

    def _lookup_columns(self, part: Part, rows: list[int]) -> Iterable[tuple]:
        """The `row_blocks.COLUMNS` of these rows. For more than a few, it is faster to read the part itself."""
        blocks = part.rows // row_blocks.BLOCK_ROWS
        is_few = len(rows) <= max(1, blocks // 4)
        found = row_blocks.read(row_blocks.path_of(self.root, part.name), rows) if is_few else None
        if found:
            return found
        table = self.read(part.name, row_blocks.COLUMNS).take(rows)
        return zip(*(column.to_pylist() for column in table.columns), strict=True)

    def holding(self, hashes: Sequence[str]) -> list[list[Match]]:
        """The rows that have each of these distinct contents now."""
        return self.matches(self.index.find(packed(hashes)), len(hashes))

    def is_named(self, hashes: Hashes) -> np.ndarray:
        """A mask of the contents that some path holds or once held."""
        is_named = self.index.has(packed(hashes))
        others = ~is_named
        is_named[others] = self.index.has(entries.earlier_keys(hashes)[others])
        return is_named

    def parts_with(self, full_paths: Column) -> list[str]:
        """The parts that may have rows of these distinct files or archives."""
        return self.parts_of(self.index.find(entries.path_keys(full_paths)))

    def of_files(self, full_paths: Column, names: Sequence[str]) -> Iterator[pa.Table]:
        """The rows of these files, and of the members of those that are archives, in batches."""
        wanted = pc.unique(full_paths).cast(pa.string())
        names = list(dict.fromkeys(["source", "path", "archive", *names]))
        for batch in self.batches(self.parts_with(wanted)):
            rows = self.table(names, batch)
            yield rows.filter(pc.is_in(columns.full_files(rows), wanted))
