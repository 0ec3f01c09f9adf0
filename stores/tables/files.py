"""Chooses the reader for a table's file by its suffix."""

from collections.abc import Collection
from pathlib import Path

from stores.errors import InputError
from stores.tables.columns import WantedColumns
from stores.tables.formats.delimited import read_delimited
from stores.tables.formats.json_lines import read_json_lines
from stores.tables.formats.parquet import read_parquet
from stores.tables.raw import RawTable


def read_file(path: Path | str, wanted: WantedColumns | Collection[str], encoding: str | None = None) -> RawTable:
    """Read the `wanted` columns, matching their names whatever the case and spacing."""
    path = Path(path)
    if not isinstance(wanted, WantedColumns):
        wanted = WantedColumns(wanted)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, wanted)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(path, wanted, encoding)
    if suffix in (".csv", ".tsv", ".tab", ".txt"):
        return read_delimited(path, wanted, encoding)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        from stores.tables.formats.excel import read_workbook  # openpyxl is slow to import

        return read_workbook(path, wanted)
    raise InputError(
        f"{path} is not a kind of table that pool5 reads. Save it as .csv, .tsv, .xlsx, .jsonl or .parquet."
    )
