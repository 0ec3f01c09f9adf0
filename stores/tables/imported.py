"""The store's own tables, which `import` adds to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stores import manifest, parquet, removals
from stores.errors import InputError
from stores.files import StrPath, atomic_path, exclusive, make_folder
from stores.tables.binding import Binder
from stores.tables.reader import PART_ROWS, TableSource, read_parts
from stores.tables.table import HASH_COLUMN, Table, describe_pictures


@dataclass
class Imported:
    kind: str
    columns: list[str]  # those of the file that were used
    pictures: dict[str, int]  # the rows that were read, by whether they have one
    replaced: int  # earlier rows that are gone
    total: int

    def __str__(self) -> str:
        return (
            f"Imported {sum(self.pictures.values()):,} {self.kind}: {describe_pictures(self.pictures)}.\n"
            f"Columns: {', '.join(self.columns)}.\n"
            f"The table now has {self.total:,} rows; {self.replaced:,} earlier rows were replaced."
        )


def import_table(
    kind: str,
    source: TableSource,
    store: StrPath = "store",
    *,
    format: str = "table",
    images_root: StrPath | None = None,
    missing_images: str | None = None,
    replace: bool = False,
) -> Imported:
    """Add rows to the store's table, in place of those with the same id or, with `replace`, of all."""
    # A Stack Exchange dump names pictures but ships none.
    missing_images = missing_images or ("mask" if format == "stackexchange" else "error")
    binder, path = Binder(store, images_root, missing_images), _path(kind, store)
    keys: set[tuple[Any, ...]] = set()
    pictures: Counter[str] = Counter()
    with TemporaryFile() as spool:  # the whole file is checked before the store is touched
        schemas = []
        for part in map(binder.bind, read_parts(kind, source, format)):
            keys.update(part.row_keys())
            pictures.update(part.picture_counts())
            schemas.append(part.arrow.schema)
            with pa.ipc.new_stream(spool, part.arrow.schema) as stream:
                stream.write_table(part.arrow)
        spool.seek(0)
        manifest.create(manifest.locate(store))
        make_folder(path.parent)
        with exclusive(path.parent / ".lock"):
            before = parquet.row_count(path) if path.exists() else 0
            old = [pq.read_schema(path)] if before and not replace else []
            parts = chain(_survivors(kind, path, keys) if old else [], _unspooled(spool, len(schemas)))
            total = _write(path, pa.unify_schemas(old + schemas), parts)
    columns = [name for name in schemas[0].names if name != HASH_COLUMN]
    return Imported(kind, columns, dict(pictures), before + len(keys) - total, total)


def imported_table(kind: str, store: StrPath = "store") -> Table:
    """The store's table of this kind. Pictures that have since been removed are masked."""
    path = _path(kind, store)
    if not path.exists():
        raise InputError(f"{store} has no {kind} table. Run `pool5 import {kind} FILE`, or give --data FILE.")
    table = Table(kind, parquet.read(path))
    if table.has_images and (removed := removals.read(manifest.locate(store))):
        hashes = table.arrow[HASH_COLUMN]
        gone = pc.is_in(hashes, pa.array(sorted(removed)))
        table = table.with_column(HASH_COLUMN, pc.if_else(gone, None, hashes))
    return table


def _survivors(kind: str, path: Path, new: set[tuple[Any, ...]]) -> Iterator[pa.Table]:
    """The stored rows that stay. A post's pairs also replace the plain post that they were found in."""
    plain = {(key[0], None, None) for key in new} if kind == "pairs" else set()
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        for batch in file.iter_batches(PART_ROWS):
            old = Table(kind, pa.table(batch))
            yield old.arrow.filter(pa.array([key not in new and key not in plain for key in old.row_keys()]))


def _unspooled(spool: IO[bytes], count: int) -> Iterator[pa.Table]:
    return (pa.ipc.open_stream(spool).read_all() for _ in range(count))


def _write(path: Path, schema: pa.Schema, parts: Iterator[pa.Table]) -> int:
    rows = 0
    with atomic_path(path) as temporary, pq.ParquetWriter(temporary, schema, write_page_checksum=True) as writer:
        for part in parts:
            writer.write_table(pa.concat_tables([schema.empty_table(), part], promote_options="default"), PART_ROWS)
            rows += len(part)
    return rows


def _path(kind: str, store: StrPath) -> Path:
    return manifest.locate(store) / "tables" / f"{kind}.parquet"
