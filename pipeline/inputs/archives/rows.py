"""The pictures in the rows of a Parquet or Arrow file, and their names."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

import pyarrow as pa

from pipeline.inputs import formats, metadata
from pipeline.inputs.archives import columns
from pipeline.inputs.archives.columns import Cell, Field
from pipeline.inputs.archives.member import DAMAGE, member, refusal_for, refused, whole_archive
from pipeline.inputs.archives.tables import Part, Table
from pipeline.items import File, Item, Refusal
from stores.catalog import IGNORED

# The columns in which img2dataset logs each download, whichever layout the pictures are in.
KEY, STATUS, ERROR = "key", "status", "error_message"
FAILED = "failed_to_"  # download, or resize


def members(open_table: Callable[[BinaryIO], Table], file: File, stream: BinaryIO) -> Iterator[Item]:
    table = open_table(stream)
    survey = columns.Survey(table)
    fields = survey.picture_fields()
    damage = survey.damage
    if fields or {KEY, STATUS, ERROR} <= set(table.schema.names):
        wanted = {KEY, STATUS, ERROR, *(field.column for field in fields)}
        described = set(metadata.wanted_columns(table.schema.names, file.fields)) - {field.column for field in fields}
        wanted |= described
        names = [name for name in table.schema.names if name in wanted]
        for part in table.parts():
            try:
                yield from _items(file, part, names, fields, described)
            except DAMAGE as error:  # the other parts may be whole
                damage = refusal_for(error)
                if damage.retry:
                    raise
    if damage:
        raise damage
    if not fields and file.span.stop is None:
        if name := columns.pixel_column(table.schema):
            raise formats.must_be_unpacked(f"{table.format} with arrays of pixels in the column {name!r}")
        yield whole_archive(file, Refusal(f"sidecar: {table.format} with no images", IGNORED))


def _items(file: File, part: Part, names: list[str], fields: list[Field], described: set[str]) -> Iterator[Item]:
    """For those of the part's rows that lie in the file's span. `described` are the columns with metadata."""
    start = max(file.span.start, part.first_row)
    part_end = part.first_row + part.rows
    stop = part_end if file.span.stop is None else min(file.span.stop, part_end)
    number = part.first_row
    for batch in part.read(names) if start < stop else ():
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for index in range(max(0, start - number), min(len(batch), stop - number)):
            row = Row(file, arrays, index, number + index)
            for item in row.pictures(fields) if fields else row.logged_failure():
                item.described = metadata.of_values({name: row.value(name) for name in described}, file.fields)
                yield item
        number += len(batch)
        if stop <= number < part_end:
            return


class Row:
    """One row of a batch."""

    def __init__(self, file: File, arrays: dict[str, pa.Array], index: int, number: int) -> None:
        self._file, self._arrays, self._index = file, arrays, index
        self._key = self.value(KEY)
        self._name = str(number if self._key is None else self._key)

    def pictures(self, fields: list[Field]) -> Iterator[Item]:
        main = None if columns.EACH in fields[0].steps else fields[0]
        is_empty = True
        for field in fields:
            for cell in field.cells(self._arrays[field.column][self._index]):
                is_empty = False
                yield self._item(cell, is_main=field is main)
        if is_empty and main:
            yield self._failure()

    def logged_failure(self) -> Iterator[Item]:
        if str(self.value(STATUS)).startswith(FAILED):
            yield self._failure()

    def _item(self, cell: Cell, is_main: bool) -> Item:
        name = self._name if is_main else f"{self._name}/{cell.place}"
        data = cell.data
        if data is None:  # named after the file, it would make a reference to that file ambiguous
            reason = f"only a path: the row names {cell.file_name} and holds no bytes; add its folder to --images"
            return refused(self._file, name, 0, Refusal(reason))
        if cell.file_name and not (is_main and self._key is not None):
            name = cell.file_name
        return member(self._file, name, len(data), lambda count: data[:count])

    def _failure(self) -> Item:
        error = self.value(ERROR)
        return refused(self._file, self._name, 0, Refusal(f"download failed: {error}" if error else "download failed"))

    def value(self, column: str) -> object:
        return self._arrays[column][self._index].as_py() if column in self._arrays else None
