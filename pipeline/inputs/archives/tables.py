"""The interface through which `rows.py` reads a table, whether it is a Parquet or an Arrow file."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa


class RowGroup(NamedTuple):
    """Rows that are stored together: a Parquet row group or an Arrow batch."""

    first_row: int
    row_count: int
    read: Callable[[list[str]], Iterator[pa.RecordBatch]]  # takes the names of columns


class Table(NamedTuple):
    """An open Parquet or Arrow file."""

    format: str  # its name in messages
    schema: pa.Schema
    row_groups: Callable[[], Iterator[RowGroup]]  # from the first, at each call
