"""The fields of a table that can hold pictures: columns of bytes or base64 text, also in structs, lists and maps."""

import binascii
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from pipeline.inputs import formats

IMAGE_COLUMNS = ("jpg", "jpeg", "png", "webp", "image", "img", "image_bytes", "bytes")
PIXEL_COLUMNS = (*IMAGE_COLUMNS, "images", "pixels", "pixel_values")
EACH_ELEMENT = None  # the step from a list or a map to its elements
Steps = tuple[str | None, ...]  # down from a column: names of struct fields, and EACH_ELEMENT

_BYTES_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType, pa.MapType)
_DATA_URL_PREFIX = re.compile(rb"data:[\w/+.-]*;base64,")
_CHAINED_URL = re.compile(r"^\w+://(.*?)::.*")  # zip://name::archive
_FROM_URL_SAFE_BASE64 = bytes.maketrans(b"-_", b"+/")
_PICTURE_NAME = re.compile(rf"(?i){formats.PICTURE_SUFFIX}$")


class Cell(NamedTuple):
    """One value of a field that holds pictures."""

    path_in_row: str  # as in `images/0`
    data: bytes | None
    file_name: str | None


@dataclass(frozen=True)
class Field:
    """A column, or something nested in one, whose values are bytes or text."""

    column: str
    steps: Steps
    is_text: bool = False
    is_file_struct: bool = False  # a struct of `bytes` and `path`, as Hugging Face datasets write

    @property
    def is_named_as_pictures(self) -> bool:
        return not self.is_text and not self.steps and self.column.lower() in IMAGE_COLUMNS

    def cells(self, column_value: pa.Scalar) -> Iterator[Cell]:
        """Yield what this field holds in one row of its column."""
        for path_in_row, value in _nested_values(column_value, self.steps, self.column):
            data, file_name = self._data_and_file_name(value)
            if data is not None or file_name:
                yield Cell(path_in_row, data, file_name)

    def all_values(self, batch: pa.RecordBatch) -> pa.Array:
        """This field's values in all rows, with no Python for each row."""
        return _nested_array(batch[self.column], self.steps)

    def is_picture(self, value: pa.Scalar) -> bool:
        """Whether one of this field's values is a picture, or only the path of one."""
        head, file_name = self._data_and_file_name(value, formats.HEAD_BYTES)
        if head is None:
            return bool(_PICTURE_NAME.search(file_name or ""))
        return bool(formats.image_format(head))

    def _data_and_file_name(self, value: pa.Scalar, most_bytes: int | None = None) -> tuple[bytes | None, str | None]:
        file_name = None
        if self.is_file_struct:
            path = value["path"].as_py() if "path" in value else None
            if isinstance(path, str):
                file_name = _CHAINED_URL.sub(r"\1", path)
            value = _storage_value(value["bytes"])
        if not value.is_valid:
            return None, file_name
        data = value.as_buffer()[:most_bytes].to_pybytes()
        if not formats.image_format(data):
            data = _picture_in_base64(data) or data
        return data, file_name


def candidate_fields(schema: pa.Schema) -> list[Field]:
    """Every field of the schema whose type can hold pictures."""
    return [field for column in schema for field in _fields_in(column.name, column.type, ())]


def pixel_column(schema: pa.Schema) -> str | None:
    """The name of a column that is named as pictures are, and holds lists of numbers."""
    for column in schema:
        element_type = _storage_type(column.type)
        is_list = isinstance(element_type, _LIST_TYPES)
        while isinstance(element_type, _LIST_TYPES):
            element_type = element_type.field(0).type
        is_number = pa.types.is_integer(element_type) or pa.types.is_floating(element_type)
        if is_list and is_number and column.name.lower() in PIXEL_COLUMNS:
            return column.name
    return None


def _fields_in(column: str, data_type: pa.DataType, steps: Steps) -> Iterator[Field]:
    data_type = _storage_type(data_type)
    if data_type in _TEXT_TYPES:
        yield Field(column, steps, is_text=True)
    elif data_type in _BYTES_TYPES or pa.types.is_fixed_size_binary(data_type):
        yield Field(column, steps)
    elif isinstance(data_type, _LIST_TYPES):  # a map is a list of keys and values
        yield from _fields_in(column, data_type.field(0).type, (*steps, EACH_ELEMENT))
    elif pa.types.is_struct(data_type):
        children = list(data_type)
        if _is_file_struct(data_type):
            yield Field(column, steps, is_file_struct=True)
            children = [child for child in children if child.name not in ("bytes", "path")]
        for child in children:
            yield from _fields_in(column, child.type, (*steps, child.name))


def _is_file_struct(struct: pa.StructType) -> bool:
    return "bytes" in struct.names and _storage_type(struct["bytes"].type) in (*_BYTES_TYPES, *_TEXT_TYPES, pa.null())


def _storage_type(data_type: pa.DataType) -> pa.DataType:
    """The type of the values behind an extension type or a dictionary."""
    if isinstance(data_type, pa.BaseExtensionType):
        return _storage_type(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return _storage_type(data_type.value_type)
    return data_type


def _storage_value(value: pa.Scalar) -> pa.Scalar:
    while value.is_valid and isinstance(value, pa.ExtensionScalar | pa.DictionaryScalar):
        value = value.value
    return value


def _nested_values(value: pa.Scalar, steps: Steps, path: str) -> Iterator[tuple[str, pa.Scalar]]:
    """Follow the steps down from one value, and yield each value that is reached after its path. Nulls are skipped."""
    value = _storage_value(value)
    if not value.is_valid:
        return
    if not steps:
        yield path, value
    elif steps[0] is EACH_ELEMENT:
        for number, element in enumerate(value.values):
            yield from _nested_values(element, steps[1:], f"{path}/{number}")
    else:
        yield from _nested_values(value[steps[0]], steps[1:], f"{path}/{steps[0]}")


def _nested_array(array: pa.Array, steps: Steps) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return _nested_array(array.storage, steps)
    if isinstance(array, pa.DictionaryArray):
        return _nested_array(array.dictionary, steps)
    if not steps:
        return array
    child = array.values if steps[0] is EACH_ELEMENT else array.field(steps[0])
    return _nested_array(child, steps[1:])


def _picture_in_base64(text: bytes) -> bytes | None:
    """The picture that this text or data URL encodes, if it does."""
    if prefix := _DATA_URL_PREFIX.match(text):
        text = text[prefix.end() :]
    digits = text.translate(_FROM_URL_SAFE_BASE64, delete=b"\r\n=")
    if len(digits) % 4 == 1:  # it was cut, and one digit makes no byte
        digits = digits[:-1]
    padding = b"=" * (-len(digits) % 4)
    with suppress(binascii.Error):
        decoded = binascii.a2b_base64(digits + padding, strict_mode=True)
        if formats.image_format(decoded):
            return decoded
    return None
