"""Whether too many new files were set aside. A scheduler's retry must not turn that failure into a success.

So each run lists its new files in the store before it begins, and the list stays until a run finds few enough of
them set aside. Each list is judged alone, so that a good night does not hide a bad one.
"""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline.execution.plan import Plan, is_past
from pipeline.execution.summary import Summary, TooManySetAside
from pipeline.inputs.listing import Listing
from stores import catalog, parquet
from stores.catalog.reader import Catalog
from stores.errors import DamagedStore
from stores.files import names_in
from stores.names import holds

FOLDER = ".unaccepted"
SCHEMA = pa.schema([("file", pa.string())])  # a full path


class NewFiles:
    """The files that were new in one run, by a hash of each, and which of them this run names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._hashes = np.unique(np.concatenate([np.zeros(1, np.uint64), *map(_hashes, self._batches())]))
        self._is_named = np.zeros(len(self._hashes), bool)

    def _batches(self) -> Iterator[pa.Table]:
        try:
            yield from parquet.parts(self.path, 4 * parquet.ROW_GROUP)
        except DamagedStore:
            raise DamagedStore(
                f"{self.path} is damaged. It only lists an earlier run's new files, so delete it."
            ) from None

    def _places(self, files: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        hashes = _hashes(files)
        places = np.searchsorted(self._hashes, hashes, "right") - 1
        return places, self._hashes[places] == hashes

    def name(self, files: pa.Table) -> np.ndarray:
        """Which of these listed files are among them."""
        places, is_there = self._places(files)
        self._is_named[places[is_there]] = True
        return is_there

    def keep_others(self, sources: Iterable[str]) -> None:
        """Leave on the list only the files that are for a run that names them.

        Only under a source of this run does a missing file mean a deleted one, and not a disk that is not mounted.
        """

        def others(files: pa.Table) -> pa.Table:
            paths = files["file"].filter(~self._is_named[self._places(files)[0]]).to_pylist()
            kept = [path for path in paths if not (any(holds(source, path) for source in sources) and is_past(path))]
            return pa.table([kept], SCHEMA)

        if not parquet.write_parts(self.path, SCHEMA, map(others, self._batches())):
            self.path.unlink()


def _hashes(files: pa.Table) -> np.ndarray:
    paths = files["file"].cast(pa.binary()).to_pylist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, paths), np.uint64, len(paths))


class Verdict:
    """Made before a run's first catalog row, and asked after its last."""

    def __init__(self, root: Path, listing: Listing, plan: Plan) -> None:
        self._root, self._listing, self._plan = root, listing, plan
        self._earlier = [NewFiles(root / FOLDER / name) for name in names_in(root / FOLDER, ".parquet")]
        self._own = root / FOLDER / f"{uuid.uuid4().hex}.parquet"
        if plan.files:
            parquet.write_parts(self._own, SCHEMA, (files.select(["file"]) for files in self._new()))

    def _new(self) -> Iterator[pa.Table]:
        for files in self._plan.todo:
            files = files.filter(files["fresh"])
            for earlier in self._earlier:
                files = files.filter(~earlier.name(files))
            yield files

    def judge(self, summary: Summary, max_set_aside: float) -> TooManySetAside | None:
        """Drop the lists that pass, and give the failure of the first that does not."""
        now = Catalog(self._root)
        failures = []

        def passes(batches: Iterable[pa.Table], which: str) -> bool:
            counts = Counter[str]()
            for files in batches:
                counts.update(_statuses(now, files) if summary.set_aside else {})
            set_aside = counts[catalog.SET_ASIDE]
            total = set_aside + counts[catalog.STORED]
            if set_aside > max_set_aside * total:
                failures.append(f"{set_aside:,} of the {total:,} {which} set aside")
            return set_aside <= max_set_aside * total

        for earlier in self._earlier:
            named = (files.filter(earlier.name(files)) for files in self._listing)
            if passes(named, "files that an earlier run found new are still"):
                earlier.keep_others(self._listing.sources)
        if self._plan.files and passes(self._new(), "new files were"):
            self._own.unlink()
        if not failures:
            return None
        return TooManySetAside(
            f"{failures[0]}, which is more than --max-set-aside {max_set_aside:g} allows. The others were kept. "
            "`pool5 status` gives the reasons. Mend or delete those files, or accept them by one run with a higher "
            "--max-set-aside.",
            summary,
        )


def _statuses(now: Catalog, files: pa.Table) -> Counter[str]:
    """Of these files' rows, and their members'. A row with another stamp tells of what the file was before."""
    counts = Counter[str]()
    for rows in now.of_files(files["file"], ["stamp", "status"]):
        stamps = files["stamp"].take(pc.index_in(catalog.full_files(rows), files["file"].combine_chunks()))
        counts.update(catalog.tally(rows["status"].filter(pc.equal(rows["stamp"], stamps))))
    return counts
