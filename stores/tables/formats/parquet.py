"""Reads a table from a Parquet file."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import InputError
from stores.tables.columns import WantedColumns, ignored_columns
from stores.tables.raw import RawTable, from_arrow


def read_parquet(path: Path, wanted: WantedColumns) -> RawTable:
    """Only the wanted columns are read from the disk."""
    try:
        header = pq.ParquetDataset(path).schema.names
        positions = wanted.locate(header, str(path))
        used = [name for position, name in enumerate(header) if position in positions.values()]
        raw = from_arrow(pq.read_table(path, columns=used), wanted, str(path))
    except FileNotFoundError:
        raise InputError(f"Cannot read {path}: No such file or directory.") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    return replace(raw, header=header, ignored=ignored_columns(header, positions))
