"""What a trained run remembers of its table's columns, and reading later tables in the same way."""

import logging
from dataclasses import dataclass, field
from typing import Any

from stores.tables.columns import Wanted, checked_mapping
from stores.tables.reader import ColumnMapping, TableSource, read_whole, without_collection
from stores.tables.schema import KINDS
from stores.tables.table import Table, home_server_in

log = logging.getLogger("pool5")


def column_record(table: Table) -> dict[str, Any]:
    """For a run's config.json: the fields of `TrainingColumns`."""
    used = [name for name in KINDS[table.kind].columns if name in table and any(table[name])]
    return {"mapping": table.mapping, "used": used, "home_server": home_server_in(table.arrow.schema)}


@dataclass
class TrainingColumns:
    """The columns of the table that a run was trained on. A format 1 run has no record of them."""

    mapping: dict[str, str] = field(default_factory=dict)
    used: list[str] = field(default_factory=list)  # those that had a value
    home_server: str | None = None  # if the posts were Mastodon's
    _said: set[str] = field(default_factory=set, init=False)  # a service calls `predict` for every request

    @without_collection()
    def read(
        self,
        kind: str,
        source: TableSource,
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
        labelled: bool = False,
    ) -> Table:
        """Read with the run's mapping under `columns`, and say which of the columns that training used are missing."""
        names = KINDS[kind].columns
        wanted = Wanted(names, checked_mapping(kind, names, columns), self.mapping, self.home_server)
        unread = KINDS[kind].targets + (() if labelled else KINDS[kind].for_learning)
        inputs = [name for name in self.used if name not in unread]
        table, notes = read_whole(kind, source, wanted, encoding, expected=self.used if labelled else inputs)
        if missing := [name for name in inputs if name not in table and wanted.mapping.get(name) != ""]:
            notes.append(
                f"{table.places.name} has no column named {' or '.join(missing)}, which training used, so the results "
                f"may be worse. Add it, or name it with --column {missing[0]}=THEIRS."
            )
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                log.warning(note)
        return table
