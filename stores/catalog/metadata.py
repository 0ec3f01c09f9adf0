"""The crawl's fields that `--metadata` names. A row keeps them as one JSON object; readers get a column for each."""

import json
from collections.abc import Collection, Iterable
from itertools import chain

import pyarrow as pa

from stores.catalog.columns import SCHEMA

TYPES = {"boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64(), "text": pa.string()}
_KIND_OF_TYPE = {bool: "boolean", int: "integer", float: "number"}
PREFIX = "crawl_"  # for a field whose name is taken, such as img2dataset's `width`


def _parse(column: pa.ChunkedArray) -> list[dict]:
    """The object of each row. Parsing them as one JSON array saves a call for each."""
    texts = column.fill_null("{}").to_pylist()
    return json.loads("[" + ",".join(texts) + "]")


def _kinds_of(values: list) -> set[str]:
    """The kinds among these JSON values. An integer too large for int64 is text."""
    types = set(map(type, values))
    found = {_KIND_OF_TYPE.get(value_type, "text") for value_type in types}
    if int in types:
        integers = [value for value in values if type(value) is int]
        if max(map(abs, integers)) >= 2**63:
            found.add("text")
    return found


def common_kinds(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From (field, kind) pairs, the narrowest kind of each field that holds all its values."""
    found: dict[str, str] = {}
    for field, kind in dict.fromkeys(pairs):
        both = {kind, found.get(field, kind)}
        if len(both) == 1:
            found[field] = kind
        elif both == {"integer", "number"}:
            found[field] = "number"
        else:
            found[field] = "text"
    return found


def kinds(column: pa.ChunkedArray) -> dict[str, str]:
    """The kind of each field in a `metadata` column."""
    rows = _parse(column.drop_null())
    pairs = []
    for field in dict.fromkeys(chain.from_iterable(rows)):
        values = [row[field] for row in rows if field in row]
        pairs += [(field, kind) for kind in _kinds_of(values)]
    return common_kinds(pairs)


def column_name(field: str, feature_sets: Collection[str]) -> str:
    return PREFIX + field if field in SCHEMA.names or field in feature_sets else field


def expand(column: pa.ChunkedArray, fields: dict[str, str]) -> dict[str, pa.Array]:
    """A column for each of these fields, which are given with their kinds. Lists and objects become JSON text."""
    rows = _parse(column) if fields else []
    expanded = {}
    for field, kind in fields.items():
        values = [row.get(field) for row in rows]
        if kind == "text":
            values = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
        elif kind == "number":
            values = [value if value is None else float(value) for value in values]
        expanded[field] = pa.array(values, TYPES[kind])
    return expanded
