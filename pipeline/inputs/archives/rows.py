"""Making items from the rows of a Parquet or Arrow file, and naming them."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from pipeline.inputs import formats, metadata
from pipeline.inputs.archives import columns
from pipeline.inputs.archives.columns import Cell, Field
from pipeline.inputs.archives.damage import PARSER_ERRORS, refusal_for
from pipeline.inputs.archives.member import read_member, refused_member, whole_archive
from pipeline.inputs.archives.picture_search import PictureSearch
from pipeline.inputs.archives.tables import RowGroup, Table
from pipeline.items import File, Item, Refusal
from stores.catalog import IGNORED

# The columns in which img2dataset logs each download, whichever layout the pictures are in.
KEY_COLUMN = "key"
STATUS_COLUMN = "status"
ERROR_COLUMN = "error_message"
LOG_COLUMNS = {KEY_COLUMN, STATUS_COLUMN, ERROR_COLUMN}
FAILED_STATUS_PREFIX = "failed_to_"  # download, or resize


class Selection(NamedTuple):
    """The parts of a table that are read."""

    picture_fields: list[Field]
    metadata_columns: set[str]
    all_columns: list[str]  # those two, and img2dataset's log


def items(file: File, table: Table) -> Iterator[Item]:
    """Yield the pictures and the failed downloads in the file's span. Damage is raised after all whole row groups."""
    search = PictureSearch(table)
    picture_fields = search.run()
    damage = search.damage
    if picture_fields or LOG_COLUMNS.issubset(table.schema.names):
        selection = _select_columns(table, picture_fields, file.fields)
        for group in table.row_groups():
            try:
                yield from _items_of_group(file, group, selection)
            except PARSER_ERRORS as error:  # the other groups may be whole
                damage = refusal_for(error)
                if damage.retry:
                    raise
    if damage:
        raise damage

    is_last_span = file.span.stop is None
    if not picture_fields and is_last_span:
        if name := columns.pixel_column(table.schema):
            raise formats.unpack_refusal(f"{table.format} with arrays of pixels in the column {name!r}")
        yield whole_archive(file, Refusal(f"sidecar: {table.format} with no images", IGNORED))


def _select_columns(table: Table, picture_fields: list[Field], extra_fields: tuple[str, ...]) -> Selection:
    picture_columns = {field.column for field in picture_fields}
    metadata_columns = set(metadata.wanted_columns(table.schema.names, extra_fields)) - picture_columns
    wanted = picture_columns | metadata_columns | LOG_COLUMNS
    return Selection(picture_fields, metadata_columns, [name for name in table.schema.names if name in wanted])


def _items_of_group(file: File, group: RowGroup, selection: Selection) -> Iterator[Item]:
    """Yield the items for those of the group's rows that lie in the file's span."""
    group_end = group.first_row + group.row_count
    start = max(file.span.start, group.first_row)
    stop = group_end if file.span.stop is None else min(file.span.stop, group_end)
    if start >= stop:
        return
    batch_start = group.first_row
    for batch in group.read(selection.all_columns):
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        batch_end = batch_start + len(batch)
        for number in range(max(start, batch_start), min(stop, batch_end)):
            row = Row(file, arrays, number - batch_start, number)
            row_items = row.pictures(selection.picture_fields) if selection.picture_fields else row.logged_failure()
            for item in row_items:
                values = {name: row.value(name) for name in selection.metadata_columns}
                item.metadata = metadata.from_values(values, file.fields)
                yield item
        if stop <= batch_end < group_end:  # a span that has the group's end reads on, which checks its row count
            return
        batch_start = batch_end


class Row:
    """One row of a table, which makes the items for its pictures."""

    def __init__(self, file: File, arrays: dict[str, pa.Array], index_in_batch: int, number: int) -> None:
        self._file = file
        self._arrays = arrays
        self._index = index_in_batch
        self._key = self.value(KEY_COLUMN)
        self._name = str(number if self._key is None else self._key)

    def value(self, column: str) -> object:
        """None if the table has no such column."""
        return self._arrays[column][self._index].as_py() if column in self._arrays else None

    def pictures(self, fields: list[Field]) -> Iterator[Item]:
        """The first field holds the row's main picture, unless it is in a list."""
        main_field = None if columns.EACH_ELEMENT in fields[0].steps else fields[0]
        is_empty = True
        for field in fields:
            for cell in field.cells(self._arrays[field.column][self._index]):
                is_empty = False
                yield self._item(cell, is_main=field is main_field)
        if is_empty and main_field:
            yield self._failed_download()

    def logged_failure(self) -> Iterator[Item]:
        """For img2dataset's log beside a tar or a folder: an item if this row's download failed."""
        if str(self.value(STATUS_COLUMN)).startswith(FAILED_STATUS_PREFIX):
            yield self._failed_download()

    def _item(self, cell: Cell, is_main: bool) -> Item:
        name = self._name if is_main else f"{self._name}/{cell.path_in_row}"
        data = cell.data
        if data is None:  # named after the file, it would make a reference to that file ambiguous
            reason = f"only a path: the row names {cell.file_name} and holds no bytes; add its folder to --images"
            return refused_member(self._file, name, 0, Refusal(reason))
        is_named_by_key = is_main and self._key is not None
        if cell.file_name and not is_named_by_key:
            name = cell.file_name
        return read_member(self._file, name, len(data), lambda count: data[:count])

    def _failed_download(self) -> Item:
        error = self.value(ERROR_COLUMN)
        reason = f"download failed: {error}" if error else "download failed"
        return refused_member(self._file, self._name, 0, Refusal(reason))
