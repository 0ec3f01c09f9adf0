"""Changes the catalog. Only the parts that hold a changed row are written again."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from stores import index, parquet
from stores.catalog import columns, history, parts, row_blocks
from stores.catalog.columns import SCHEMA
from stores.catalog.reader import Catalog
from stores.files import clear_temporaries, copy_file, make_folder, sync, write_json_gz
from stores.index import Index, NewFile


class CatalogWriter(Catalog):
    """A catalog that can be changed. Its own reads see the changes at once, and other readers see them on `commit`.

    The caller holds the store's lock, and has no other writer open.
    """

    def __init__(self, root: Path, afresh: bool = False) -> None:
        """With `afresh` it starts empty, and `commit` deletes every part that is there now."""
        self._afresh = afresh
        if not afresh:
            clear_leftovers(root)
        super().__init__(root)
        self._index = Index.load(root / index.FOLDER / parts.FOLDER)
        self._is_changed = False
        self._to_delete: list[str] = []
        self.written: list[str] = []  # the parts that it has added
        if afresh or not (self.folder / parts.LIST).exists():
            self._to_delete = _parts_and_spares_on_disk(root)
        self._last_number = max(map(parts.number_of, self._to_delete or self.parts), default=0)
        if afresh or self._to_delete:  # this is the migration of a format 1 catalog, too
            self.parts = {}
            self._begin()
            for name in list(self._in_memory):
                self.add(self._in_memory.pop(name))

    def _load(self) -> None:
        if not self._afresh:
            super()._load()

    @property
    def index(self) -> Index:
        if self.parts.keys() != set(self._index.files):
            self._index = self._index_of_parts(self._index, may_save=True)
        return self._index

    def _entries(self, part: str) -> NewFile:
        """A writer saves a part's row blocks when it indexes the part."""
        row_blocks.write(row_blocks.path_of(self.root, part), self.read(part, row_blocks.COLUMNS))
        return super()._entries(part)

    def _begin(self) -> None:
        """Before the first change, leave the file that tells the next writer to clean up if this one is killed."""
        if not self._is_changed:
            make_folder(self.folder)
            (self.folder / parts.PENDING).touch()
            sync(self.folder)
            self._is_changed = True

    def add(self, rows: pa.Table) -> None:
        """Add rows of files that the catalog has no row for."""
        for piece in parts.split(rows):
            self._write(piece)

    def _write(self, rows: pa.Table) -> None:
        self._begin()
        self._last_number += 1
        name = parts.new_name(self._last_number)
        path, spare = parts.copies(self.root, name)
        parquet.write(path, rows)
        copy_file(path, spare)
        self.parts[name] = parts.summarise(name, rows, path.stat().st_size)
        self.written.append(name)

    def replace(self, part: str, rows: pa.Table) -> None:
        self.drop(part)
        self.add(rows)

    def drop(self, part: str) -> None:
        self._begin()
        del self.parts[part]
        self._to_delete.append(part)

    def put(self, rows: pa.Table, ordered: Callable[[pa.Table, pa.Table], pa.Table] | None = None) -> None:
        """Add rows in place of those of the same files. `ordered` joins old and new rows so that the last counts."""
        if not len(rows):
            return
        rows = rows.select(SCHEMA.names)
        paths_and_files = pa.chunked_array([*columns.full_paths(rows).chunks, *columns.full_files(rows).chunks])
        old = self.take_out(paths_and_files)
        joined = ordered(old, rows) if ordered else pa.concat_tables([old, rows])
        self.add(history.latest(joined))

    def take_out(self, full_paths: pa.ChunkedArray) -> pa.Table:
        """Drop the rows with these paths and those of these archives' members, and return them."""
        wanted = pc.unique(full_paths)
        taken = [SCHEMA.empty_table()]
        for batch in self.batches(self.parts_with(wanted)):
            paths = self.table(["source", "path", "archive"], batch)
            is_wanted = pc.or_(pc.is_in(columns.full_paths(paths), wanted), pc.is_in(columns.full_files(paths), wanted))
            start = 0
            for part in batch:
                mask = is_wanted.slice(start, self.parts[part].rows)
                start += len(mask)
                if pc.any(mask).as_py():
                    rows = self.read(part)
                    taken.append(rows.filter(mask))
                    self.replace(part, rows.filter(pc.invert(mask)))
        return pa.concat_tables(taken)

    def merge_small(self, names: Iterable[str]) -> None:
        """Join the small ones among these parts, source by source."""
        small = defaultdict(list)
        for name in list(names):
            if name in self.parts and self.parts[name].rows < parts.ROWS // 2:
                small[self.parts[name].source].append(name)
        for group in small.values():
            for batch in self.batches(group):
                if len(batch) > 1:
                    self.add(self.table(of_parts=batch))
                    for name in batch:
                        self.drop(name)

    def commit(self, in_one_segment: bool = False) -> None:
        """Show all the changes to readers at once, and bring the index up to date."""
        if self._is_changed:
            empty = [name for name, part in self.parts.items() if not part.rows]
            for name in empty:
                self.drop(name)
            if not self.parts:
                self._write(SCHEMA.empty_table())  # so that other programs still find the columns
            write_json_gz(self.folder / parts.LIST, list(self.parts.values()))
            self.version = self._version()
        self._index = self.index.save(in_one_segment)
        if self._is_changed:
            _delete(self.root, self._to_delete)
            self._to_delete = []
            self._is_changed = False


def _delete(root: Path, names: Iterable[str]) -> None:
    """Delete parts that are not on the list, with their copies, and then the PENDING file."""
    folders = set()
    for name in names:
        for path in [*parts.copies(root, name), row_blocks.path_of(root, name)]:
            if path.exists():
                path.unlink()
                folders.add(path.parent)
    for folder in folders:
        sync(folder)
    (root / parts.FOLDER / parts.PENDING).unlink()


def clear_leftovers(root: Path) -> None:
    """Delete the parts that a killed writer had not yet listed, or not yet deleted."""
    folder = root / parts.FOLDER
    if not (folder / parts.PENDING).exists() or not (folder / parts.LIST).exists():
        return
    listed = Catalog(root).parts.keys()
    for top in [*parts.folders(root), row_blocks.folder_of(root)]:
        for place in [top, *top.glob("[0-9]*[0-9]")]:
            clear_temporaries(place)
    _delete(root, set(_parts_and_spares_on_disk(root)) - listed)


def _parts_and_spares_on_disk(root: Path) -> list[str]:
    return [name for folder in parts.folders(root) for name in parts.on_disk(folder)]
