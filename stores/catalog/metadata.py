"""The crawl's fields that `--metadata` names. A row keeps them as one JSON object; readers get a column for each."""

import json
from collections.abc import Collection, Iterable

import pyarrow as pa

from stores.catalog.columns import SCHEMA

TYPES = {"boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64(), "text": pa.string()}
PREFIX = "crawl_"  # for a field whose name is taken, such as img2dataset's `width`


def _parse(column: pa.ChunkedArray) -> list[dict]:
    """The object of each row. Parsing them as one JSON array saves a call for each."""
    texts = column.fill_null("{}").to_pylist()
    return json.loads("[" + ",".join(texts) + "]")


def _kind(value: object) -> str:
    """The key in TYPES for a JSON value."""
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int):
        return "integer" if abs(value) < 2**63 else "text"
    return "number" if isinstance(value, float) else "text"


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
    return common_kinds((field, _kind(value)) for row in rows for field, value in row.items())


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
