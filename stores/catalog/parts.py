"""The list of the catalog's parts, with a summary of each. Replacing this one file is what changes the catalog."""

import posixpath
import re
import uuid
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from stores import files
from stores.catalog import columns, metadata
from stores.catalog.columns import REMOVED, SET_ASIDE, STORED
from stores.files import SPARES, names_in
from stores.names import holds

FOLDER = "catalog"
LIST = "_parts.json.gz"  # pandas skips names that start with an underscore
PENDING = ".pending"  # while it exists, parts that are not on the list are a killed writer's
ROWS = 16_384  # changing one row rewrites its part
NAME = re.compile(r"([0-9]{4,6}/)?[0-9]{10}-[0-9a-f]{8}\.parquet")
SUBFOLDER = re.compile(r"[0-9]{4,6}")
FORMAT_1_NAME = re.compile(r"[0-9]{10}\.parquet")


class Part(NamedTuple):
    """The summary of a part that the list holds, so that most questions need not open the part."""

    name: str
    source: str
    rows: int
    size: int  # in bytes
    statuses: dict[str, int]  # the rows of each status
    reasons: dict[str, int]  # the files set aside for each kind of reason
    removed: int  # rows of contents that were removed on request
    unread: int  # rows of files that could not be read
    runs: dict[str, int]  # the stored files of each run that has a row here
    oldest: float  # of the times when its contents were first seen, in seconds
    newest: float
    first_path: str  # in alphabetical order
    last_path: str
    metadata: dict[str, str]  # the kind of each `--metadata` field

    def may_hold(self, place: str) -> bool:
        """Whether it can have rows of this file, or of anything in this folder or archive."""
        if holds(place, self.source):
            return True
        if not holds(self.source, place):
            return False
        path = place[len(self.source.removesuffix("/")) + 1 :]
        return self.first_path[: len(path)] <= path <= self.last_path


def summarise(name: str, rows: pa.Table, size: int) -> Part:
    """The summary of a part of `size` bytes. Its rows must all be of one source."""
    earlier_seconds = pc.list_flatten(pc.split_pattern(rows["earlier_seen"].drop_null(), ",")).cast(pa.int64())
    microseconds = pc.min_max(rows["first_seen"].cast(pa.int64())).as_py()
    paths = pc.min_max(rows["path"]).as_py()
    runs_of_stored = rows["run"].filter(pc.equal(rows["status"], STORED))
    return Part(
        name=name,
        source=rows["source"][0].as_py() if len(rows) else "",
        rows=len(rows),
        size=size,
        statuses=columns.tally(rows["status"]),
        reasons=columns.reason_tally(rows["reason"].filter(pc.equal(rows["status"], SET_ASIDE))),
        removed=int(columns.has_reason(rows, REMOVED).to_numpy().sum()),
        unread=int(is_unread(rows).to_numpy().sum()),
        runs=dict.fromkeys(columns.tally(rows["run"]), 0) | columns.tally(runs_of_stored),
        oldest=min([(microseconds["min"] or 0) / 1e6, *earlier_seconds.to_pylist()]),
        newest=(microseconds["max"] or 0) / 1e6,
        first_path=paths["min"] or "",
        last_path=paths["max"] or "",
        metadata=metadata.kinds(rows["metadata"]),
    )


def is_unread(rows: pa.Table) -> pa.ChunkedArray:
    """A mask of the rows whose files could not be read."""
    return pc.and_(rows["retry"].fill_null(False), pc.is_null(rows["content_hash"]))


def split(rows: pa.Table) -> list[pa.Table]:
    """Cut rows into parts, each with one source and at most ROWS rows."""
    pieces = []
    for source in rows["source"].unique():
        of_source = rows.filter(pc.equal(rows["source"], source))
        pieces += [of_source[start : start + ROWS] for start in range(0, len(of_source), ROWS)]
    return pieces


def new_name(number: int) -> str:
    """No two parts ever share a name, even in copies of a store, so an index entry cannot mean another part."""
    folder = f"{number // files.FOLDER_FILES:04d}/" if number >= files.FOLDER_FILES else ""
    return f"{folder}{number:010d}-{uuid.uuid4().hex[:8]}.parquet"


def number_of(name: str) -> int:
    """The number in a part's name. Later parts have higher ones."""
    return int(posixpath.basename(name)[:10])


def folders(root: Path) -> tuple[Path, Path]:
    """Where the parts are, and where their spare copies are."""
    return root / FOLDER, root / SPARES / FOLDER


def copies(root: Path, name: str) -> tuple[Path, Path]:
    """The path of a part, and that of its spare copy."""
    folder, spares = folders(root)
    return folder / name, spares / name


def on_disk(folder: Path) -> list[str]:
    """The files that are named as parts of either format, oldest first."""
    names = names_in(folder, ".parquet")
    for subfolder in names_in(folder, SUBFOLDER):
        names += [f"{subfolder}/{name}" for name in names_in(folder / subfolder, ".parquet")]
    names = [name for name in names if NAME.fullmatch(name) or FORMAT_1_NAME.fullmatch(name)]
    return sorted(names, key=number_of)
