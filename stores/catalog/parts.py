"""The list of the catalog's parts, with a summary of each. Replacing this one file is what changes the catalog."""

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
FORMAT_1_NAME = re.compile(r"[0-9]{10}\.parquet")


class Part(NamedTuple):
    """What can be known of a part without opening it."""

    name: str
    source: str
    rows: int
    size: int  # in bytes
    statuses: dict[str, int]
    reasons: dict[str, int]  # why files were set aside
    removed: int  # rows of contents that were removed on request
    unread: int  # rows of files that could not be read
    runs: dict[str, int]  # the stored files of each run that has a row here
    oldest: float  # of the times when its contents were first seen, in seconds
    newest: float
    first_path: str  # in alphabetical order
    last_path: str
    metadata: dict[str, str]  # the kind of each further field

    def may_hold(self, place: str) -> bool:
        """Whether it can have rows of this file, or of anything in this folder or archive."""
        if holds(place, self.source):
            return True
        inside = place[len(self.source.removesuffix("/")) + 1 :]
        return holds(self.source, place) and self.first_path[: len(inside)] <= inside <= self.last_path


def summarise(name: str, rows: pa.Table, size: int) -> Part:
    """`rows` are all of one source."""
    earlier = pc.list_flatten(pc.split_pattern(rows["earlier_seen"].drop_null(), ",")).cast(pa.int64())
    seen = pc.min_max(rows["first_seen"].cast(pa.int64())).as_py()
    paths = pc.min_max(rows["path"]).as_py()
    stored = rows["run"].filter(pc.equal(rows["status"], STORED))
    return Part(
        name=name,
        source=rows["source"][0].as_py() if len(rows) else "",
        rows=len(rows),
        size=size,
        statuses=columns.tally(rows["status"]),
        reasons=columns.reason_tally(rows["reason"].filter(pc.equal(rows["status"], SET_ASIDE))),
        removed=int(columns.has_reason(rows, REMOVED).to_numpy().sum()),
        unread=int(is_unread(rows).to_numpy().sum()),
        runs=dict.fromkeys(columns.tally(rows["run"]), 0) | columns.tally(stored),
        oldest=min([(seen["min"] or 0) / 1e6, *earlier.to_pylist()]),
        newest=(seen["max"] or 0) / 1e6,
        first_path=paths["min"] or "",
        last_path=paths["max"] or "",
        metadata=metadata.kinds(rows["metadata"]),
    )


def is_unread(rows: pa.Table) -> pa.ChunkedArray:
    return pc.and_(rows["retry"].fill_null(False), pc.is_null(rows["content_hash"]))


def split(rows: pa.Table) -> list[pa.Table]:
    """The rows as parts should hold them."""
    by_source = [rows.filter(pc.equal(rows["source"], source)) for source in rows["source"].unique()]
    return [some[start : start + ROWS] for some in by_source for start in range(0, len(some), ROWS)]


def new_name(number: int) -> str:
    """No two parts ever share a name, even in copies of a store, so an index entry cannot mean another part."""
    folder = f"{number // files.FOLDER_FILES:04d}/" if number >= files.FOLDER_FILES else ""
    return f"{folder}{number:010d}-{uuid.uuid4().hex[:8]}.parquet"


def number_of(name: str) -> int:
    return int(name.rpartition("/")[2][:10])


def folders(root: Path) -> tuple[Path, Path]:
    """Where the parts are, and where their spare copies are."""
    return root / FOLDER, root / SPARES / FOLDER


def on_disk(folder: Path) -> list[str]:
    """The files that are named as parts of either format, oldest first."""
    names = names_in(folder, ".parquet")
    for subfolder in names_in(folder, re.compile("[0-9]{4,6}")):
        names += [f"{subfolder}/{name}" for name in names_in(folder / subfolder, ".parquet")]
    return sorted((name for name in names if NAME.fullmatch(name) or FORMAT_1_NAME.fullmatch(name)), key=number_of)
