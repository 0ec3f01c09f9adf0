"""The catalog: one row for each file seen, in write-once Parquet parts that each hold rows of one source.

`reader` and `writer` are the way in, and `parts` keeps the list of the parts. This namespace re-exports `columns`.
"""

from stores.catalog.columns import (
    CRAWL_COLUMNS,
    DROPPED,
    IGNORED,
    LOST,
    REMOVED,
    SCHEMA,
    SET_ASIDE,
    STORED,
    TIME,
    codes,
    file_column,
    full_files,
    full_paths,
    has_reason,
    is_under,
    promised_sets,
    promises,
    reason_tally,
    tally,
    with_cells,
    with_column,
    with_values,
)

__all__ = [
    "CRAWL_COLUMNS",
    "DROPPED",
    "IGNORED",
    "LOST",
    "REMOVED",
    "SCHEMA",
    "SET_ASIDE",
    "STORED",
    "TIME",
    "codes",
    "file_column",
    "full_files",
    "full_paths",
    "has_reason",
    "is_under",
    "promised_sets",
    "promises",
    "reason_tally",
    "tally",
    "with_cells",
    "with_column",
    "with_values",
]
