"""The rows that a run was trained on, for training it again."""

import logging
from pathlib import Path

import numpy as np

from models.runs.folder import ROWS, checked_path
from stores import parquet
from stores.errors import InputError
from stores.tables import Table, imported_table
from stores.tables.imported import has_table

log = logging.getLogger("pool5")


def keep_rows(folder: Path, table: Table) -> None:
    parquet.write(folder / ROWS, table.arrow)


def earlier_rows(folder: Path, seen: np.ndarray, new: Table, store: Path) -> Table | None:
    """The rows that a run was trained on: its own copy, or else the store's table. None if `new` has them all."""
    if (folder / ROWS).exists():
        return Table(new.kind, parquet.read(checked_path(folder, ROWS)))
    if not _count_missing(seen, new):
        return None
    imported = imported_table(new.kind, store) if has_table(new.kind, store) else None
    if imported is not None and not _count_missing(seen, imported, new):
        log.info(f"{folder} has not kept its rows, so they are taken from the store's {new.kind} table.")
        return imported
    raise InputError(
        f"The run {folder} can only be updated by training it again. It has not kept its {len(seen):,} rows, and "
        f"the store has no {new.kind} table with them all. Give the table that it was trained on as --earlier FILE."
    )


def check_earlier(folder: Path, seen: np.ndarray, earlier: Table, new: Table) -> None:
    """Check the table given as --earlier. It may lack some of the run's rows, as after a deletion request."""
    if _count_missing(seen, earlier) == len(seen):
        raise InputError(f"{earlier.places.name} has none of the rows of {folder}. Give the table it was trained on.")
    if missing := _count_missing(seen, earlier, new):
        log.warning(f"{missing:,} of the {len(seen):,} rows of {folder} are in neither table, and are left out.")


def _count_missing(seen: np.ndarray, *tables: Table) -> int:
    present = np.concatenate([table.row_numbers() for table in tables])
    return int(np.count_nonzero(~np.isin(seen, present)))
