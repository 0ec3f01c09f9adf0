"""The store's own tables, which `import` adds to."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from stores import manifest, parquet, removals
from stores.errors import InputError
from stores.files import StrPath, exclusive, make_folder
from stores.tables.binding import bind_images
from stores.tables.reader import TableSource, read_table
from stores.tables.schema import KINDS
from stores.tables.table import HASH_COLUMN, Table


@dataclass
class Imported:
    table: Table  # the rows that were read
    replaced: int  # earlier rows that are gone
    total: int

    def __str__(self) -> str:
        columns = ", ".join(name for name in KINDS[self.table.kind].columns if name in self.table)
        return (
            f"Imported {self.table.summary()}.\nColumns: {columns}.\n"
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
    new = bind_images(read_table(kind, source, format), store, images_root, missing_images)
    manifest.create(Path(store))
    path = _path(kind, store)
    make_folder(path.parent)
    with exclusive(path.parent / ".lock"):
        before, kept = parquet.row_count(path) if path.exists() else 0, []
        if before and not replace:
            old = Table(kind, parquet.read(path))
            kept = [old.arrow.filter(pa.array(_survivors(old, new)))]
        merged = pa.concat_tables([*kept, new.arrow], promote_options="default")
        parquet.write(path, merged)
    return Imported(new, before + len(new) - len(merged), len(merged))


def imported_table(kind: str, store: StrPath = "store") -> Table:
    """The store's table of this kind. Pictures that have since been removed are masked."""
    path = _path(kind, store)
    if not path.exists():
        raise InputError(f"{store} has no {kind} table. Run `pool5 import {kind} FILE`, or give --data FILE.")
    table = Table(kind, parquet.read(path))
    if table.has_images and (removed := removals.read(Path(store))):
        hashes = table.arrow[HASH_COLUMN]
        gone = pc.is_in(hashes, pa.array(sorted(removed)))
        table = table.with_column(HASH_COLUMN, pc.if_else(gone, None, hashes))
    return table


def _survivors(old: Table, new: Table) -> list[bool]:
    """A post's labelled pairs replace their own keys, and also the plain post that they were found in."""
    keys = set(new.row_keys())
    keys |= {(key[0],) + (None,) * (len(key) - 1) for key in keys}
    return [key not in keys for key in old.row_keys()]


def _path(kind: str, store: StrPath) -> Path:
    return Path(store, "tables", f"{kind}.parquet")
