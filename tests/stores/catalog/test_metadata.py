import json

import pyarrow as pa
import pytest

from stores.catalog import metadata


@pytest.mark.parametrize(
    ("values", "kind", "expanded"),
    [
        ([True, False], "boolean", [True, False]),
        ([1, 2**63 - 1], "integer", [1, 2**63 - 1]),
        ([1, 0.5], "number", [1.0, 0.5]),
        ([0.5, -(2**63), 1], "text", ["0.5", str(-(2**63)), "1"]),
        ([1, True], "text", ["1", "true"]),
        (["a", [1], 2], "text", ["a", "[1]", "2"]),
    ],
)
def test_a_field_gets_the_narrowest_kind_that_holds_all_its_values(values, kind, expanded):
    column = pa.chunked_array([[None, '{"other": "x"}'], [json.dumps({"field": value}) for value in values]])
    kinds = metadata.kinds(column)
    assert list(kinds.items()) == [("other", "text"), ("field", kind)]
    assert metadata.expand(column, kinds)["field"].to_pylist() == [None, None, *expanded]
