"""Whether too many new files were set aside. A scheduler's retry must not turn that failure into a success.

So each run lists its new files in the store before it begins, and the list stays until a run finds few enough of
them set aside. Each list is judged alone, so that a good night does not hide a bad one.
"""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution.plan import Plan, is_past
from pipeline.execution.summary import Summary, TooManySetAside
from stores import catalog, parquet
from stores.errors import DamagedStore
from stores.files import names_in

FOLDER = ".unaccepted"
NAME = ["source", "path"]
STAMPED = pa.schema([("source", pa.large_string()), ("path", pa.large_string()), ("stamp", pa.int64())])


class NewFiles(NamedTuple):
    """The files that were new in one run."""

    list_path: Path
    named: pa.Table  # those that this run's `--images` names, with their stamps now
    others: pa.Table  # those that are left for a run that names them
    earlier: bool


class Verdict:
    """Made before a run's first catalog row, and asked after its last."""

    def __init__(self, root: Path, run: str, listings: dict[str, pa.Table], plan: Plan) -> None:
        self._root = root
        self._lists: list[NewFiles] = []
        fresh = _stamped({source: files.filter(files["fresh"]) for source, files in plan.todo.items()})
        for name in names_in(root / FOLDER, ".parquet"):
            files = _read(root / FOLDER / name)
            named = _stamped(listings).join(files, NAME, join_type="left semi")
            others = _still_there(files.join(named, NAME, join_type="left anti"), listings)
            self._lists.append(NewFiles(root / FOLDER / name, named, others, earlier=True))
            fresh = fresh.join(files, NAME, join_type="left anti")
        if len(fresh):
            path = root / FOLDER / f"{run}.parquet"
            parquet.write(path, fresh.select(NAME))
            self._lists.append(NewFiles(path, fresh, fresh[:0], earlier=False))

    def judge(self, summary: Summary, max_set_aside: float) -> TooManySetAside | None:
        """Drop the lists that pass, and give the failure of the first that does not."""
        failures = []
        for files in self._lists:
            counts = self._statuses(files.named) if summary.set_aside and len(files.named) else {}
            set_aside = counts.get(catalog.SET_ASIDE, 0)
            total = set_aside + counts.get(catalog.STORED, 0)
            if set_aside > max_set_aside * total:
                which = "files that an earlier run found new are still" if files.earlier else "new files were"
                failures.append(f"{set_aside:,} of the {total:,} {which} set aside")
            elif not len(files.others):
                files.list_path.unlink()
            elif len(files.named):
                parquet.write(files.list_path, files.others)
        if not failures:
            return None
        return TooManySetAside(
            f"{failures[0]}, which is more than --max-set-aside {max_set_aside:g} allows. The others were kept. "
            "`pool5 status` gives the reasons. Mend or delete those files, or accept them by one run with a higher "
            "--max-set-aside.",
            summary,
        )

    def _statuses(self, files: pa.Table) -> dict[str, int]:
        """Of these files' rows, and their members'. A row with another stamp tells of what the file was before."""
        rows = catalog.read(self._root, ["source", "path", "archive", "stamp", "status"])
        rows = rows.filter(pc.is_in(rows["stamp"], files["stamp"].combine_chunks()))
        by_file = pa.table([rows["source"], catalog.file_column(rows), rows["stamp"]], STAMPED.names).cast(STAMPED)
        theirs = by_file.append_column("status", rows["status"]).join(files, STAMPED.names, join_type="left semi")
        return catalog.tally(theirs["status"])


def _stamped(by_source: dict[str, pa.Table]) -> pa.Table:
    tables = [
        pa.table([pa.repeat(source, len(files)), files["path"], files["stamp"]], STAMPED.names).cast(STAMPED)
        for source, files in by_source.items()
    ]
    return pa.concat_tables([STAMPED.empty_table(), *tables])


def _still_there(files: pa.Table, listings: dict[str, pa.Table]) -> pa.Table:
    """Only under a source of this run does a missing file mean a deleted one, and not a disk that is not mounted."""
    names = zip(*(files[column].to_pylist() for column in NAME), strict=True)
    kept = [source not in listings or not is_past(source, path) for source, path in names]
    return files.filter(pa.array(kept, pa.bool_()))


def _read(path: Path) -> pa.Table:
    try:
        return parquet.read(path, NAME)
    except DamagedStore:
        raise DamagedStore(f"{path} is damaged. It only lists an earlier run's new files, so delete it.") from None
