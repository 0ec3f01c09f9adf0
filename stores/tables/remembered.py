"""Records how a run's training table was read, and reads later tables in the same way."""

import logging
from dataclasses import dataclass, field
from typing import Any

from stores.tables.columns import ColumnMapping, WantedColumns, checked_mapping
from stores.tables.reader import TableSource, garbage_collector_paused, read_plain_table
from stores.tables.schema import KINDS
from stores.tables.table import Table, home_server_in

log = logging.getLogger("pool5")


def column_record(table: Table) -> dict[str, Any]:
    """The fields of `TrainingColumns` for this table, as a run's config.json keeps them."""
    used = [name for name in KINDS[table.kind].columns if name in table and any(table[name])]
    return {"mapping": table.mapping, "used": used, "home_server": home_server_in(table.arrow.schema)}


@dataclass
class TrainingColumns:
    """Reads tables for a trained run, and gives each warning only once. A format 1 run has the empty defaults."""

    mapping: dict[str, str] = field(default_factory=dict)  # the --column pairs of training
    used: list[str] = field(default_factory=list)  # the columns that had a value in training
    home_server: str | None = None  # if the posts were Mastodon's
    _warnings_given: set[str] = field(default_factory=set, init=False)  # a service calls `predict` for every request

    @garbage_collector_paused()
    def read(
        self,
        kind: str,
        source: TableSource,
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
        labelled: bool = False,
    ) -> Table:
        """Read a table, and warn if it lacks an input that training used. `columns` overrules the run's mapping."""
        names = KINDS[kind].columns
        wanted = WantedColumns(names, given=checked_mapping(kind, names, columns), remembered=self.mapping)
        inputs = [name for name in self.used if name not in KINDS[kind].targets]
        if not labelled:
            inputs = [name for name in inputs if name not in KINDS[kind].training_only]
        expected = self.used if labelled else inputs
        table, warnings = read_plain_table(kind, source, wanted, encoding, self.home_server, expected)
        missing = [name for name in inputs if name not in table and not wanted.is_dismissed(name)]
        if missing:
            warnings.append(
                f"{table.places.name} has no column named {' or '.join(missing)}, which training used, so the results "
                f"may be worse. Add it, or name it with --column {missing[0]}=THEIRS."
            )
        for warning in warnings:
            if warning not in self._warnings_given:
                self._warnings_given.add(warning)
                log.warning(warning)
        return table
