"""Where in a table's columns the pictures are: plainly, in structs, lists and maps, or as base64 text."""

import binascii
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from pipeline.inputs import formats
from pipeline.inputs.archives.member import DAMAGE, refusal_for
from pipeline.inputs.archives.tables import Part, Table
from pipeline.items import Refusal

IMAGE_COLUMNS = ("jpg", "jpeg", "png", "webp", "image", "img", "image_bytes", "bytes")
PIXEL_COLUMNS = (*IMAGE_COLUMNS, "images", "pixels", "pixel_values")
SAMPLE_VALUES = 1000  # a field is taken to hold no pictures when this many of its values are none
EACH = None  # the step from a list or a map to its elements

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType, pa.MapType)
_DATA_URL = re.compile(rb"data:[\w/+.-]*;base64,")
_CHAINED_URL = re.compile(r"^\w+://(.*?)::.*")  # zip://name::archive
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PICTURE_NAME = re.compile(r"(?i)\.(jpe?g|png|webp|gif|avif|hei[cf]|bmp|tiff?)$")


class Cell(NamedTuple):
    """One value of a field that holds pictures."""

    place: str  # in its row, as in `images/0`
    data: bytes | None
    file_name: str | None


@dataclass(frozen=True)
class Field:
    """A column, or something nested in one, whose values are bytes or text."""

    column: str
    steps: tuple[str | None, ...]  # down from the column: names of struct fields, and EACH
    is_text: bool = False
    is_wrapped: bool = False  # in a struct of `bytes` and `path`, as Hugging Face datasets write

    @property
    def is_named_as_pictures(self) -> bool:
        return not self.is_text and not self.steps and self.column.lower() in IMAGE_COLUMNS

    def cells(self, value: pa.Scalar) -> Iterator[Cell]:
        """What this field holds in one row of its column."""
        for place, leaf in _descend(value, self.steps, self.column):
            data, file_name = self._content(leaf)
            if data is not None or file_name:
                yield Cell(place, data, file_name)

    def shows_a_picture(self, leaf: pa.Scalar) -> bool:
        data, file_name = self._content(leaf, formats.HEAD_BYTES)
        return bool(_PICTURE_NAME.search(file_name or "") if data is None else formats.image_format(data))

    def _content(self, leaf: pa.Scalar, most: int | None = None) -> tuple[bytes | None, str | None]:
        file_name = None
        if self.is_wrapped:
            path = leaf["path"].as_py() if "path" in leaf else None
            file_name = _CHAINED_URL.sub(r"\1", path) if isinstance(path, str) else None
            leaf = _plain(leaf["bytes"])
        if not leaf.is_valid:
            return None, file_name
        data = leaf.as_buffer()[:most].to_pybytes()
        return data if formats.image_format(data) else _from_base64(data), file_name


def _from_base64(data: bytes) -> bytes:
    """The picture that this text spells, or else the data as it is."""
    prefix = _DATA_URL.match(data)
    text = data[prefix.end() if prefix else 0 :].translate(_URL_SAFE, b"\r\n=")
    if len(text) % 4 == 1:  # it was cut, and one digit makes no byte
        text = text[:-1]
    with suppress(binascii.Error):
        decoded = binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
        if formats.image_format(decoded):
            return decoded
    return data


def _plain(value: pa.Scalar) -> pa.Scalar:
    while value.is_valid and isinstance(value, pa.ExtensionScalar | pa.DictionaryScalar):
        value = value.value
    return value


def _descend(value: pa.Scalar, steps: tuple[str | None, ...], place: str) -> Iterator[tuple[str, pa.Scalar]]:
    value = _plain(value)
    if not value.is_valid:
        return
    if not steps:
        yield place, value
    elif steps[0] is EACH:
        for number, element in enumerate(value.values):
            yield from _descend(element, steps[1:], f"{place}/{number}")
    else:
        yield from _descend(value[steps[0]], steps[1:], f"{place}/{steps[0]}")


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    return _plain_type(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _fields(column: str, kind: pa.DataType, steps: tuple[str | None, ...] = ()) -> Iterator[Field]:
    kind = _plain_type(kind)
    if kind in _TEXT:
        yield Field(column, steps, is_text=True)
    elif kind in _BYTES or pa.types.is_fixed_size_binary(kind):
        yield Field(column, steps)
    elif isinstance(kind, _LISTS):  # a map is a list of keys and values
        yield from _fields(column, kind.field(0).type, (*steps, EACH))
    elif pa.types.is_struct(kind):
        is_wrapped = "bytes" in kind.names and _plain_type(kind["bytes"].type) in (*_BYTES, *_TEXT, pa.null())
        if is_wrapped:
            yield Field(column, steps, is_wrapped=True)
        for child in kind:
            if not (is_wrapped and child.name in ("bytes", "path")):
                yield from _fields(column, child.type, (*steps, child.name))


def _values(array: pa.Array, steps: tuple[str | None, ...]) -> pa.Array:
    """All the values of a field in a batch, with no Python for each row."""
    if isinstance(array, pa.ExtensionArray):
        return _values(array.storage, steps)
    if isinstance(array, pa.DictionaryArray):
        return _values(array.dictionary, steps)
    if not steps:
        return array
    return _values(array.values if steps[0] is EACH else array.field(steps[0]), steps[1:])


class Survey:
    """Finds the fields that hold pictures, by their names or by their first values."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._fields = [field for column in table.schema for field in _fields(column.name, column.type)]
        self._found = {field for field in self._fields if field.is_named_as_pictures}
        self._values_left = {field: SAMPLE_VALUES for field in self._fields if field not in self._found}
        self.damage: Refusal | None = None  # it may have hidden such a field

    def picture_fields(self) -> list[Field]:
        """The likeliest to be a row's main picture comes first."""
        try:
            for part in self._table.parts() if self._values_left else ():
                for field in list(self._values_left):
                    self._sample(field, part)
                if not self._values_left:
                    break
        except DAMAGE as error:
            self._note(error)
        found = [field for field in self._fields if field in self._found]
        return sorted(found, key=lambda field: (not field.is_named_as_pictures, field.is_text, len(field.steps)))

    def _sample(self, field: Field, part: Part) -> None:
        try:
            for batch in part.read([field.column]):
                values = _values(batch[field.column], field.steps)
                for value in values if values.null_count < len(values) else ():
                    if value.is_valid and self._settles(field, value):
                        del self._values_left[field]
                        return
        except DAMAGE as error:
            self._note(error)

    def _settles(self, field: Field, value: pa.Scalar) -> bool:
        if field.shows_a_picture(value):
            self._found.add(field)
        self._values_left[field] -= 1
        return field in self._found or not self._values_left[field]

    def _note(self, error: Exception) -> None:
        self.damage = refusal_for(error)
        if self.damage.retry:  # the fields, and so the names of rows, must not depend on a passing fault
            raise self.damage


def pixel_column(schema: pa.Schema) -> str | None:
    """A column that is named as pictures are, and holds lists of numbers."""
    for column in schema:
        kind, is_list = _plain_type(column.type), False
        while isinstance(kind, _LISTS):
            kind, is_list = kind.field(0).type, True
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if is_list and is_number and column.name.lower() in PIXEL_COLUMNS:
            return column.name
    return None
