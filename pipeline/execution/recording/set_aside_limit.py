"""`--max-set-aside`: failing a run in which too many of the new files were set aside.

A scheduler's retry must fail too, although those files are no longer new by then. So each run saves a list of its new
files in the store before it begins, and the list stays until a run finds few enough of them set aside. Each list is
checked by itself, so that a good night does not hide a bad one.
"""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline.execution.plan import Plan
from pipeline.execution.recording.failed_reads import needs_no_retry
from pipeline.execution.summary import Summary, TooManySetAside
from pipeline.inputs.listing import Listing
from stores import catalog, parquet
from stores.catalog.reader import Catalog
from stores.errors import DamagedStore
from stores.files import names_in

FOLDER = ".unaccepted"
SCHEMA = pa.schema([("file", pa.string())])  # a full path


class SetAsideLimit:
    """Checks the lists of new files, this run's and earlier runs', against the limit."""

    def __init__(self, root: Path, listing: Listing, plan: Plan) -> None:
        self._root = root
        self._listing = listing
        self._plan = plan
        self._earlier_lists = [NewFileList(root / FOLDER / name) for name in names_in(root / FOLDER, ".parquet")]
        self._own_list = root / FOLDER / f"{uuid.uuid4().hex}.parquet"

    def save_new_files(self) -> None:
        """Call this before the run writes its first catalog row."""
        if self._plan.file_count:
            parquet.write_parts(self._own_list, SCHEMA, (files.select(["file"]) for files in self._new_files()))

    def check(self, summary: Summary, max_set_aside: float) -> TooManySetAside | None:
        """After the run's last catalog row: drop the lists that pass, and return the error of the first that fails."""
        failures = []
        for earlier in self._earlier_lists:
            listed_again = (files.filter(earlier.contains(files)) for files in self._listing)
            if excess := self._excess(listed_again, summary, max_set_aside):
                failures.append(f"{excess} files that an earlier run found new are still set aside")
            else:
                earlier.drop_checked_files(self._listing)
        if self._plan.file_count:
            if excess := self._excess(self._new_files(), summary, max_set_aside):
                failures.append(f"{excess} new files were set aside")
            else:
                self._own_list.unlink()
        if not failures:
            return None
        return TooManySetAside(
            f"{failures[0]}, which is more than --max-set-aside {max_set_aside:g} allows. Sound files were kept. "
            "`pool5 status` gives the reasons. Mend or delete those files, or accept them by one run with a higher "
            "--max-set-aside.",
            summary,
        )

    def _new_files(self) -> Iterator[pa.Table]:
        """This run's new or changed files, but for those on an earlier list."""
        for files in self._plan.to_read:
            files = files.filter(files["fresh"])
            for earlier in self._earlier_lists:
                files = files.filter(~earlier.contains(files))
            yield files

    def _excess(self, batches: Iterable[pa.Table], summary: Summary, max_set_aside: float) -> str | None:
        """Words such as "7 of the 13" if too many of these files are set aside, or else None."""
        if not summary.set_aside:
            return None
        current = Catalog(self._root)
        statuses = Counter[str]()
        for files in batches:
            statuses.update(_count_statuses(current, files))
        set_aside = statuses[catalog.SET_ASIDE]
        total = set_aside + statuses[catalog.STORED]
        return f"{set_aside:,} of the {total:,}" if set_aside > max_set_aside * total else None


def _count_statuses(current: Catalog, files: pa.Table) -> Counter[str]:
    """Count the rows of these files and of their members, but not those from before a file last changed."""
    statuses = Counter[str]()
    for rows in current.of_files(files["file"], ["stamp", "status"]):
        file_numbers = pc.index_in(catalog.full_files(rows), files["file"].combine_chunks())
        has_present_stamp = pc.equal(rows["stamp"], files["stamp"].take(file_numbers))
        statuses.update(catalog.tally(rows["status"].filter(has_present_stamp)))
    return statuses


class NewFileList:
    """The saved list of one earlier run's new files. Only a hash of each path is kept in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        lowest = np.zeros(1, np.uint64)  # so that every search finds a position
        self._hashes = np.unique(np.concatenate([lowest, *map(_path_hashes, self._read())]))

    def contains(self, files: pa.Table) -> np.ndarray:
        hashes = _path_hashes(files)
        return self._hashes[self._positions(hashes)] == hashes

    def drop_checked_files(self, listing: Listing) -> None:
        """Take off the list the files that this run has listed or found deleted. Delete the list if none is left."""
        is_listed = np.zeros(len(self._hashes), bool)
        for files in listing:
            hashes = _path_hashes(files)
            positions = self._positions(hashes)
            is_listed[positions[self._hashes[positions] == hashes]] = True

        def unchecked(files: pa.Table) -> pa.Table:
            positions = self._positions(_path_hashes(files))
            unlisted = files["file"].filter(~is_listed[positions]).to_pylist()
            return pa.table([[path for path in unlisted if not needs_no_retry(path, listing.sources)]], SCHEMA)

        files_left = parquet.write_parts(self._path, SCHEMA, map(unchecked, self._read()))
        if not files_left:
            self._path.unlink()

    def _positions(self, hashes: np.ndarray) -> np.ndarray:
        """Where each hash is in `_hashes`, if it is there at all."""
        return np.searchsorted(self._hashes, hashes, "right") - 1

    def _read(self) -> Iterator[pa.Table]:
        try:
            yield from parquet.parts(self._path, 4 * parquet.ROW_GROUP)
        except DamagedStore:
            raise DamagedStore(
                f"{self._path} is damaged. It only lists an earlier run's new files, so delete it."
            ) from None


def _path_hashes(files: pa.Table) -> np.ndarray:
    paths = files["file"].cast(pa.binary()).to_pylist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, paths), np.uint64, len(paths))
