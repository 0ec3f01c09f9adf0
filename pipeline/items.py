"""The records that pass between the stages of a run.

A Job is cut into Tasks, each with some Files. Reading a File gives one Item, or one for each member of an archive, and
each Item becomes a catalog row.
"""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import pyarrow as pa

from pipeline.specs import Spec
from stores import catalog, manifest

if TYPE_CHECKING:
    from pipeline.decoding.jpeg import Jpeg

READER_VERSION = 1  # raise it when files that were refused or misread can now be read; see `execution/rerun.py`
FIRST_SIDEWAYS_ORIENTATION = 5  # EXIF orientations 5 to 8 swap the width and the height


@dataclass(frozen=True)
class Job:
    """What every worker of a run needs to know."""

    id: str
    store: Path
    specs: dict[str, Spec]
    device: str | None
    weights: Path | None
    sources: tuple[str, ...]
    images: int  # an estimate of how many there are to read

    @property
    def folder(self) -> Path:
        """This folder exists while the run is the store's writer. A killed run's workers stop once it is deleted."""
        return self.store / manifest.RUN_FOLDER / self.id


class Span(NamedTuple):
    """A part of an archive, in a tar's bytes, a zip's members or a Parquet file's rows."""

    start: int = 0
    stop: int | None = None  # None is the archive's end


WHOLE = Span()


class File(NamedTuple):
    """A file as it was listed. `source` and `path` are escaped, as in the catalog."""

    source: str
    path: str
    size: int
    mtime: int  # microseconds
    stamp: int  # see `stamp_of`
    problem: str | None = None  # why it cannot be read, if the listing already showed that
    fresh: bool = True  # it is new or has changed. An unchanged file may be read too, as for a new feature set.
    was_stored: bool = False  # the catalog has a stored row for it or for a member, perhaps from before it changed
    span: Span = WHOLE  # what to read of it, if it is an archive
    fields: tuple[str, ...] = ()  # of the crawl's metadata, to keep beside the standard ones


def stamp_of(size: int, mtime_ns: int, change: int) -> int:
    """One number that changes when a file does. A rerun compares it with the catalog's, and reads no bytes to do so.

    `change` is the inode's change time, which catches an overwrite that keeps the size and the mtime.
    READER_VERSION is added, so that a rerun can tell by subtraction which version of pool5 wrote a row.
    """
    mixed = size * 0x9E3779B97F4A7C15 + mtime_ns * 0xC2B2AE3D27D4EB4F + change * 0x165667B19E3779F9
    return (mixed + READER_VERSION) & (2**63 - 1)


@dataclass(frozen=True)
class Task:
    """Some files, or a part of one archive, for one worker process."""

    COLUMNS: ClassVar = File._fields[: File._fields.index("span")]  # the fields that differ from file to file

    id: int
    count: int  # of its files
    size: int  # in bytes
    packed: bytes  # the files' COLUMNS as an Arrow stream, so that the feeding process runs no Python for each file
    span: Span = WHOLE
    first_part: int = 0  # if an archive is cut, the id of its first task. The others have the ids that follow.
    fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, number: int, files: pa.Table, fields: tuple[str, ...] = ()) -> "Task":
        files = files.select(cls.COLUMNS)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, files.schema) as stream:
            stream.write_table(files)
        size = int(files["size"].to_numpy().sum())
        return cls(number, len(files), size, sink.getvalue().to_pybytes(), fields=fields)

    @property
    def files(self) -> list[File]:
        table = pa.ipc.open_stream(self.packed).read_all()
        columns = (column.to_pylist() for column in table.columns)
        return list(map(File, *columns, repeat(self.span), repeat(self.fields)))


class Header(NamedTuple):
    """What screening learned about a picture."""

    format: str
    width: int  # as stored, before `orientation`
    height: int
    orientation: int = 1
    progressive: bool = False
    primaries: int | None = None  # the code point of a gamut that must be converted to sRGB
    plain: "Jpeg | None" = None  # the file taken apart, if it is a JPEG that DALI decodes as Pillow would


UNKNOWN = Header("", 0, 0)


class Refusal(Exception):
    """A file gets no features. The message is the reason: its kind, then any detail after a colon."""

    def __init__(self, reason: str, status: str = catalog.SET_ASIDE, retry: bool = False) -> None:
        super().__init__(reason)
        self.status = status
        self.retry = retry


def unreadable(error: BaseException) -> Refusal:
    """The refusal for a failed read, which is tried again next run. A fault of the machine is raised instead."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        raise error
    if isinstance(error, FileNotFoundError):
        return Refusal("could not be read: it has vanished, or is a dead link", retry=True)
    return Refusal(f"could not be read: {getattr(error, 'strerror', None) or error}", retry=True)


@dataclass(slots=True)
class Item:
    """A file, or a member of an archive, on its way to a catalog row."""

    file: File
    path: str
    size: int
    data: bytes = b""  # dropped as soon as it is not needed
    in_archive: bool = False
    link: str | None = None  # the path of the member that this one is a link to
    content_hash: str | None = None
    header: Header = UNKNOWN
    status: str = catalog.STORED
    reason: str | None = None
    retry: bool = False  # the next run reads it again, changed or not
    features: str | None = None  # the array sets that have it once this run is done, joined by commas
    needs: tuple[str, ...] = ()  # the array sets to compute
    computed: bool = False  # this item goes through the networks
    owner: int | None = None  # if it is a copy of another item of this run, the task that computes that one
    metadata: dict[str, str | None] | None = None  # the crawl's metadata: a row's own, or a sidecar's for its picture
    is_sidecar: bool = False

    def refuse(self, refusal: Refusal) -> "Item":
        self.status = refusal.status
        self.reason = str(refusal)
        self.retry = refusal.retry
        self.features = None
        self.drop_bytes()
        return self

    def drop_bytes(self) -> None:
        self.data = b""
        if self.header.plain is not None:  # which holds the bytes too
            self.header = self.header._replace(plain=None)


@contextmanager
def refusing(item: Item) -> Iterator[None]:
    """Record a Refusal in the item, and go on."""
    try:
        yield
    except Refusal as refusal:
        item.refuse(refusal)


def grouped(items: Iterable[Item], group_bytes: int, most_items: int) -> Iterator[list[Item]]:
    """Consecutive items, in groups that end once they reach either limit."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += len(item.data)
        if size >= group_bytes or len(group) == most_items:
            yield group
            group = []
            size = 0
    if group:
        yield group


# A task's result: catalog rows, with the fields of Item and File that are needed until the rows are committed.
RESULT_SCHEMA = pa.schema(
    [
        *catalog.SCHEMA,
        ("fresh", pa.bool_()),
        ("computed", pa.bool_()),
        ("owner", pa.int64()),
        ("link", pa.string()),
        ("is_sidecar", pa.bool_()),
    ]
)


def to_table(items: list[Item]) -> pa.Table:
    """The items' rows, in RESULT_SCHEMA."""
    rows = [_result_row(item) for item in items]
    return pa.Table.from_struct_array(pa.array(rows, pa.struct(RESULT_SCHEMA)))


def concat_results(tables: list[pa.Table]) -> pa.Table:
    """The list may be empty."""
    return pa.concat_tables([RESULT_SCHEMA.empty_table(), *tables])


def _result_row(item: Item) -> dict[str, object]:
    """A column that is left out is null."""
    file = item.file
    header = item.header
    in_archive = item.in_archive or file.span != WHOLE
    # A stored file that has gone or cannot be opened counts as unchanged, to keep the row that finds its features.
    could_not_be_opened = item.retry and not item.content_hash and not in_archive
    keeps_old_row = file.was_stored and could_not_be_opened
    row: dict[str, object] = {
        "source": file.source,
        "path": item.path,
        "content_hash": item.content_hash,
        "status": item.status,
        "reason": item.reason,
        "size": item.size,
        "mtime": file.mtime,
        "archive": file.path if in_archive else None,
        "stamp": file.stamp,
        "retry": item.retry,
        "features": item.features,
        "fresh": file.fresh and not keeps_old_row,
        "computed": item.computed,
        "owner": item.owner,
        "link": item.link,
        "is_sidecar": item.is_sidecar,
    }
    if header.format:
        is_sideways = header.orientation >= FIRST_SIDEWAYS_ORIENTATION
        row["width"] = header.height if is_sideways else header.width
        row["height"] = header.width if is_sideways else header.height
        row["format"] = header.format
        row["progressive"] = header.progressive
    if item.metadata:
        row.update(item.metadata)
    return row
