"""What passes between the stages of a run."""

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
        """It exists while this run is the store's writer. A killed run's workers stop writing when it goes."""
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
    stamp: int
    problem: str | None = None  # why listing it was already enough
    fresh: bool = True  # new or changed, as opposed to read again
    was_stored: bool = False  # the catalog has features for it, or for a member, as it once was
    span: Span = WHOLE  # what to read of it, if it is an archive
    fields: tuple[str, ...] = ()  # of the crawl's metadata, to keep beside the standard ones


READER_VERSION = 1  # raise it when files that were refused or misread can be read; see `plan._with_versions`


def stamp_of(size: int, mtime_ns: int, change: int) -> int:
    """`change` is the inode's change time, which catches an overwrite that keeps the size and the mtime."""
    mixed = size * 0x9E3779B97F4A7C15 + mtime_ns * 0xC2B2AE3D27D4EB4F + change * 0x165667B19E3779F9
    return (mixed + READER_VERSION) & (2**63 - 1)


@dataclass(frozen=True)
class Task:
    """Some files, or a part of one archive, for one worker process."""

    COLUMNS: ClassVar = File._fields[: File._fields.index("span")]

    id: int
    count: int  # of its files
    size: int  # in bytes
    packed: bytes  # their fields as an Arrow stream, which costs the coordinator nothing a file
    span: Span = WHOLE
    first_part: int = 0  # of a span: the id of the task for its archive's start. The other parts follow it.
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
        self.status, self.retry = status, retry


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
    retry: bool = False
    features: str | None = None
    needs: tuple[str, ...] = ()  # the array sets to compute
    computed: bool = False
    owner: int | None = None  # the task that computes this content, when it is a copy
    described: dict[str, str | None] | None = None  # the crawl's metadata: a row's own, or a sidecar's for its picture
    is_sidecar: bool = False

    def refuse(self, refusal: Refusal) -> "Item":
        self.status, self.reason, self.retry = refusal.status, str(refusal), refusal.retry
        self.features = None
        self.drop_bytes()
        return self

    def drop_bytes(self) -> None:
        self.data = b""
        self.header = Header(*self.header[:-1])


@contextmanager
def refusing(item: Item) -> Iterator[None]:
    """Record a Refusal in the item, and go on."""
    try:
        yield
    except Refusal as refusal:
        item.refuse(refusal)


def grouped(items: Iterable[Item], size: int, count: int) -> Iterator[list[Item]]:
    """Runs of about `size` bytes, and of at most `count` items."""
    group, total = [], 0
    for item in items:
        group.append(item)
        total += len(item.data)
        if total >= size or len(group) == count:
            yield group
            group, total = [], 0
    if group:
        yield group


RESULT = pa.schema(
    [
        *catalog.SCHEMA,
        ("fresh", pa.bool_()),
        ("computed", pa.bool_()),
        ("owner", pa.int64()),
        ("link", pa.string()),
        ("is_sidecar", pa.bool_()),
    ]
)


def _row(item: Item) -> dict[str, object]:
    file, header = item.file, item.header
    in_archive = item.in_archive or file.span != WHOLE
    # A file that has gone, or cannot be opened, keeps the row that finds its features.
    keeps_old_row = file.was_stored and item.retry and not item.content_hash and not in_archive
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
        is_turned = header.orientation > 4
        row["width"] = header.height if is_turned else header.width
        row["height"] = header.width if is_turned else header.height
        row["format"] = header.format
        row["progressive"] = header.progressive
    return row | item.described if item.described else row


def to_table(items: list[Item]) -> pa.Table:
    """Catalog rows, plus what the coordinator needs to know about each."""
    return pa.Table.from_struct_array(pa.array(list(map(_row, items)), pa.struct(RESULT)))
