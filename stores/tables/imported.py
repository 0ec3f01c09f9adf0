"""The tables that a store keeps in tables/KIND.parquet: importing rows, merging stores and reading them back."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stores import manifest, parquet, removals
from stores.errors import Busy, DamagedStore, InputError
from stores.files import StrPath, clear_temporaries, exclusive, make_folder
from stores.keys import as_keys
from stores.store import FeatureStore
from stores.tables import pictures
from stores.tables.binding import Binder
from stores.tables.columns import ColumnMapping
from stores.tables.reader import PART_ROWS, TableSource, garbage_collector_paused, read_parts
from stores.tables.replacement import NewRows
from stores.tables.table import HASH_COLUMN, Table, describe_pictures, home_server_in

HASHES_AT_ONCE = 500_000


@dataclass
class ImportSummary:
    """Says what an import did. The command prints it."""

    kind: str
    columns: list[str]  # those of the file that were used
    pictures: dict[str, int]  # the rows that were read, counted by whether they have a picture
    replaced: int  # earlier rows that were dropped
    total: int  # rows in the table now

    def __str__(self) -> str:
        return (
            f"Imported {sum(self.pictures.values()):,} {self.kind}: {describe_pictures(self.pictures)}.\n"
            f"Columns: {', '.join(self.columns)}.\n"
            f"The table now has {self.total:,} rows; {self.replaced:,} earlier rows were replaced."
        )


class _StagedRows:
    """Keeps the new rows in a temporary file, so that all of them are checked before the store is touched."""

    def __init__(self, kind: str, parts: Iterable[Table], file: IO[bytes]) -> None:
        self._kind = kind
        self._file = file
        self.schemas: list[pa.Schema] = []  # of each part
        self.picture_counts: Counter[str] = Counter()
        for part in parts:
            self.schemas.append(part.arrow.schema)
            self.picture_counts.update(part.picture_counts())
            with pa.ipc.new_stream(file, part.arrow.schema) as stream:
                stream.write_table(part.arrow)

    def parts(self) -> Iterator[Table]:
        self._file.seek(0)
        for _ in self.schemas:
            yield Table(self._kind, pa.ipc.open_stream(self._file).read_all())


@garbage_collector_paused()
def import_table(
    kind: str,
    source: TableSource,
    store: StrPath = "store",
    *,
    format: str = "table",
    images_root: StrPath | None = None,
    missing_images: str | None = None,
    replace: bool = False,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> ImportSummary:
    """Add rows to the store's table. They replace the rows with the same id, or with `replace` all earlier rows."""
    if not missing_images:  # a Stack Exchange dump names pictures but ships none
        missing_images = "mask" if format == "stackexchange" else "error"
    binder = Binder(store, images_root, missing_images)
    path = _table_path(kind, store)
    home_server = None if replace else _stored_home_server(path)
    catalog_at_start = binder.store.current_catalog() if binder.store else None
    parts = read_parts(kind, source, format, columns=columns, encoding=encoding, home_server=home_server)
    with TemporaryFile() as file:
        staged = _StagedRows(kind, map(binder.bind, parts), file)
        manifest.create(manifest.locate(store))
        with _locked(path), _explaining_damage(path):
            clear_temporaries(path.parent)
            if binder.store and catalog_at_start and not catalog_at_start.is_current():
                _require_pictures_still_stored(binder.store, staged.parts())
            rows_before = _row_count(path, may_be_damaged=replace)  # replacing is how a damaged table is mended
            keeps_earlier_rows = path.exists() and not replace
            schemas = [pq.read_schema(path), *staged.schemas] if keeps_earlier_rows else staged.schemas
            # The metadata holds the last import's --column pairs, for a run to remember.
            schema = pa.unify_schemas(schemas).with_metadata(schemas[-1].metadata or {})
            total = _write_table(path, schema, staged.parts, keeps_earlier_rows)
    used_columns = [name for name in staged.schemas[0].names if name != HASH_COLUMN]
    replaced = rows_before + staged.picture_counts.total() - total
    return ImportSummary(kind, used_columns, dict(staged.picture_counts), replaced, total)


def _stored_home_server(path: Path) -> str | None:
    if not path.exists():
        return None
    with _explaining_damage(path):
        return home_server_in(parquet.schema(path))


def _require_pictures_still_stored(store: FeatureStore, parts: Iterable[Table]) -> None:
    """`forget` waits for the table's lock, but may have run between the binding and the locking."""
    for part in parts:
        hashes = pictures.distinct(part.image_hashes)
        freed = set(hashes) - store.holding(hashes).keys() - removals.read(store.root)
        if freed:
            raise Busy("Nothing was imported, as `forget` freed some of the pictures meanwhile. Run this again.")


def _row_count(path: Path, may_be_damaged: bool) -> int:
    if not path.exists():
        return 0
    try:
        return parquet.row_count(path)
    except DamagedStore:
        if may_be_damaged:
            return 0
        raise


def merge_tables(other: Path, root: Path) -> None:
    """Add another store's tables, whose rows replace those with the same id."""
    for theirs in sorted(other.glob("tables/*.parquet")):
        ours = _table_path(theirs.stem, root)
        with _locked(ours):
            schemas = [pq.read_schema(path) for path in (ours, theirs) if path.exists()]
            _write_table(ours, pa.unify_schemas(schemas), partial(_stored_parts, theirs), ours.exists())


def _write_table(
    path: Path, schema: pa.Schema, read_new_parts: Callable[[], Iterator[Table]], keeps_earlier_rows: bool
) -> int:
    """Write the earlier rows that are not replaced, and then the new rows. Return the number of rows."""
    kept_parts: Iterable[pa.Table] = ()
    if keeps_earlier_rows:
        kept_parts = map(NewRows(read_new_parts()).rows_kept, _stored_parts(path))
    new_parts = (part.arrow for part in read_new_parts())

    def with_all_columns(part: pa.Table) -> pa.Table:
        return pa.concat_tables([schema.empty_table(), part], promote_options="default")

    return parquet.write_parts(path, schema, map(with_all_columns, chain(kept_parts, new_parts)))


def with_rows(earlier: Table, new: Table) -> Table:
    """The rows of both tables. The new ones replace earlier ones as they do in an import."""
    kept = NewRows([new]).rows_kept(earlier)
    arrow = pa.concat_tables([kept, new.arrow], promote_options="default")
    arrow = arrow.replace_schema_metadata(new.arrow.schema.metadata)
    kept_numbers = -np.arange(1, len(kept) + 1)  # as Places marks the rows of an earlier table
    places = new.places.with_numbers(np.concatenate([kept_numbers, new.places.numbers]))
    return Table(new.kind, arrow, places)


def has_table(kind: str, store: StrPath) -> bool:
    return _table_path(kind, store).exists()


def imported_table(kind: str, store: StrPath = "store") -> Table:
    """The store's table of this kind. Pictures that have since been removed are masked."""
    path = _table_path(kind, store)
    if not path.exists():
        raise InputError(f"{store} has no {kind} table. Run `pool5 import {kind} FILE`, or give --data FILE.")
    with _explaining_damage(path):
        table = Table(kind, parquet.read(path))
    if not table.has_images:
        return table
    return table.without_pictures(removals.read(manifest.locate(store)))


def pictures_in_tables(root: Path) -> Iterator[np.ndarray]:
    """Yield the content hashes that the store's tables name, in batches."""
    for path in sorted(root.glob("tables/*.parquet")):
        with _explaining_damage(path):
            if HASH_COLUMN not in parquet.schema(path).names:
                continue
            for rows in parquet.parts(path, HASHES_AT_ONCE, [HASH_COLUMN]):
                hashes_of_row = pc.split_pattern(rows[HASH_COLUMN].drop_null(), pictures.SEPARATOR)
                yield as_keys(pc.list_flatten(hashes_of_row))


def _table_path(kind: str, store: StrPath) -> Path:
    return manifest.locate(store) / "tables" / f"{kind}.parquet"


def _stored_parts(path: Path) -> Iterator[Table]:
    for rows in parquet.parts(path, PART_ROWS):
        yield Table(path.stem, rows)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the lock on the store's folder of tables, which is made if need be."""
    make_folder(path.parent)
    with exclusive(path.parent / ".lock"):
        yield


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    """Give an error about a damaged table the remedy that applies to tables."""
    try:
        yield
    except DamagedStore:
        raise DamagedStore(
            f"{path} is damaged. Make it again with `pool5 import {path.stem} FILE --replace`."
        ) from None
