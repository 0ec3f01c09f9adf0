"""The store's own tables, which `import` adds to."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stores import manifest, parquet, removals
from stores.errors import Busy, DamagedStore, InputError
from stores.files import StrPath, clear_temporaries, exclusive, make_folder
from stores.keys import as_keys
from stores.store import FeatureStore
from stores.tables.binding import Binder
from stores.tables.pictures import SEPARATOR, distinct
from stores.tables.possessees import is_at
from stores.tables.reader import PART_ROWS, ColumnMapping, TableSource, read_parts, without_collection
from stores.tables.table import HASH_COLUMN, Places, Table, describe_pictures, home_server_in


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


@without_collection()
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
) -> Imported:
    """Add rows to the store's table, in place of those with the same id or, with `replace`, of all."""
    # A Stack Exchange dump names pictures but ships none.
    missing_images = missing_images or ("mask" if format == "stackexchange" else "error")
    binder, path = Binder(store, images_root, missing_images), _path(kind, store)
    incoming = _Incoming()
    pictures: Counter[str] = Counter()
    server = None
    if path.exists() and not replace:
        with _naming_the_remedy(kind, path):
            server = home_server_in(parquet.schema(path))
    bound_to = binder.store.current_catalog() if binder.store else None
    with TemporaryFile() as spool:  # the whole file is checked before the store is touched
        schemas = []
        for part in map(
            binder.bind, read_parts(kind, source, format, columns=columns, encoding=encoding, server=server)
        ):
            incoming.add(part)
            pictures.update(part.picture_counts())
            schemas.append(part.arrow.schema)
            with pa.ipc.new_stream(spool, part.arrow.schema) as stream:
                stream.write_table(part.arrow)
        spool.seek(0)
        manifest.create(manifest.locate(store))
        make_folder(path.parent)
        with exclusive(path.parent / ".lock"), _naming_the_remedy(kind, path):
            clear_temporaries(path.parent)
            before, parts = 0, _unspooled(spool, len(schemas))
            if binder.store and bound_to and not bound_to.is_current():
                parts = (_still_stored(binder.store, Table(kind, part)) for part in parts)
            names = [name for name in schemas[0].names if name != HASH_COLUMN]
            if path.exists() and replace:
                with suppress(DamagedStore):  # replacing is how a damaged table is mended
                    before = parquet.row_count(path)
            elif path.exists():
                before = parquet.row_count(path)
                schemas.insert(0, pq.read_schema(path))
                parts = chain(map(incoming.survivors, _stored_parts(path)), parts)
            # The metadata holds the last import's --column pairs, for a run to remember.
            total = _write(path, pa.unify_schemas(schemas).with_metadata(schemas[-1].metadata or {}), parts)
    return Imported(kind, names, dict(pictures), before + pictures.total() - total, total)


def _still_stored(store: FeatureStore, part: Table) -> pa.Table:
    """`forget` waits for the table's lock, but may have run between the binding and the locking."""
    hashes = distinct(part[HASH_COLUMN]) if HASH_COLUMN in part else []
    if set(hashes) - store.holding(hashes).keys() - removals.read(store.root):
        raise Busy("Nothing was imported, as `forget` freed some of the pictures meanwhile. Run this again.")
    return part.arrow


def merge_tables(other: Path, root: Path) -> None:
    """Add another store's tables, whose rows replace those with the same id."""
    for theirs in sorted(other.glob("tables/*.parquet")):
        path = _path(theirs.stem, root)
        make_folder(path.parent)
        with exclusive(path.parent / ".lock"):
            incoming = _Incoming()
            schemas, parts = [pq.read_schema(theirs)], parquet.parts(theirs, PART_ROWS)
            if path.exists():
                for part in _stored_parts(theirs):
                    incoming.add(part)
                schemas.insert(0, pq.read_schema(path))
                parts = chain(map(incoming.survivors, _stored_parts(path)), parts)
            _write(path, pa.unify_schemas(schemas), parts)


def pictures_in_tables(root: Path) -> Iterator[np.ndarray]:
    """The content hashes that the store's tables name, in batches."""
    for path in sorted(root.glob("tables/*.parquet")):
        with _naming_the_remedy(path.stem, path):
            if HASH_COLUMN in parquet.schema(path).names:
                for rows in parquet.parts(path, 500_000, [HASH_COLUMN]):
                    yield as_keys(pc.list_flatten(pc.split_pattern(rows[HASH_COLUMN].drop_null(), SEPARATOR)))


def _stored_parts(path: Path) -> Iterator[Table]:
    return (Table(path.stem, rows) for rows in parquet.parts(path, PART_ROWS))


def has_table(kind: str, store: StrPath) -> bool:
    return _path(kind, store).exists()


def imported_table(kind: str, store: StrPath = "store") -> Table:
    """The store's table of this kind. Pictures that have since been removed are masked."""
    path = _path(kind, store)
    if not path.exists():
        raise InputError(f"{store} has no {kind} table. Run `pool5 import {kind} FILE`, or give --data FILE.")
    with _naming_the_remedy(kind, path):
        table = Table(kind, parquet.read(path))
    return table.without_pictures(removals.read(manifest.locate(store))) if table.has_images else table


def with_rows(earlier: Table, new: Table) -> Table:
    """Both tables' rows. The new ones replace earlier ones as they do in an import."""
    incoming = _Incoming()
    incoming.add(new)
    arrow = pa.concat_tables([incoming.survivors(earlier), new.arrow], promote_options="default")
    numbers = np.concatenate([-1 - np.arange(len(arrow) - len(new)), new.places.numbers])
    places = Places(new.places.name, new.places.unit, numbers)
    return Table(new.kind, arrow.replace_schema_metadata(new.arrow.schema.metadata), places)


@dataclass
class _Incoming:
    """As much of the new rows as decides which stored rows they replace."""

    identities: set[tuple[Any, ...]] = field(default_factory=set)
    texts: dict[str, set[str]] = field(default_factory=dict)  # of pairs, by post
    possessees: set[tuple[str, str | None]] = field(default_factory=set)

    def add(self, part: Table) -> None:
        self.identities.update(identities := part.identities())
        if part.kind == "pairs":
            for text, (post, possessee, _) in zip(part["text"], identities, strict=True):
                self.texts.setdefault(post, set()).add(text)
                self.possessees.add((post, possessee))

    def survivors(self, old: Table) -> pa.Table:
        gone = [
            key in self.identities or (key[0] in self.texts and self._outdates(old["text"][row], *key))
            for row, key in enumerate(old.identities())
        ]
        return old.arrow.filter(pc.invert(pa.array(gone, pa.bool_())))

    def _outdates(self, text: str, post: str, possessee: str | None, start: int | None) -> bool:
        """Whether a pair's post was edited, or it is the plain post, or its wrong start was corrected."""
        if text not in self.texts[post] or possessee is None:
            return True
        return (post, possessee) in self.possessees and (start is None or not is_at(text, possessee, start))


@contextmanager
def _naming_the_remedy(kind: str, path: Path) -> Iterator[None]:
    try:
        yield
    except DamagedStore:
        raise DamagedStore(f"{path} is damaged. Make it again with `pool5 import {kind} FILE --replace`.") from None


def _unspooled(spool: IO[bytes], count: int) -> Iterator[pa.Table]:
    return (pa.ipc.open_stream(spool).read_all() for _ in range(count))


def _write(path: Path, schema: pa.Schema, parts: Iterator[pa.Table]) -> int:
    empty = schema.empty_table()
    return parquet.write_parts(path, schema, (pa.concat_tables([empty, p], promote_options="default") for p in parts))


def _path(kind: str, store: StrPath) -> Path:
    return manifest.locate(store) / "tables" / f"{kind}.parquet"
