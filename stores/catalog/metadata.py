"""The crawl's further fields. A row keeps them as one JSON object, and readers get a column for each."""

import json
from collections.abc import Collection, Iterable

import pyarrow as pa

from stores.catalog.columns import SCHEMA

TYPES = {"boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64(), "text": pa.string()}
PREFIX = "crawl_"  # for a field whose name is taken, such as img2dataset's `width`


def _objects(column: pa.ChunkedArray) -> list[dict]:
    return json.loads(f"[{','.join(column.fill_null('{}').to_pylist())}]")


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int):
        return "integer" if abs(value) < 2**63 else "text"
    return "number" if isinstance(value, float) else "text"


def common_kinds(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each field, the narrowest kind that holds all its values."""
    found: dict[str, str] = {}
    for name, kind in dict.fromkeys(pairs):
        both = {kind, found.get(name, kind)}
        found[name] = kind if len(both) == 1 else "number" if both == {"integer", "number"} else "text"
    return found


def kinds(column: pa.ChunkedArray) -> dict[str, str]:
    return common_kinds((name, _kind(value)) for row in _objects(column.drop_null()) for name, value in row.items())


def column_name(field: str, feature_sets: Collection[str]) -> str:
    return PREFIX + field if field in SCHEMA.names or field in feature_sets else field


def expand(column: pa.ChunkedArray, fields: dict[str, str]) -> dict[str, pa.Array]:
    """A column for each of these fields, given with their kinds. Lists and objects are JSON text."""
    rows = _objects(column) if fields else []
    found = {}
    for name, kind in fields.items():
        values = [row.get(name) for row in rows]
        if kind == "text":
            values = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
        elif kind == "number":
            values = [value if value is None else float(value) for value in values]
        found[name] = pa.array(values, TYPES[kind])
    return found
