"""The members of an archive of any format, and the places where it may be cut into spans."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, Protocol, TypeVar

from pipeline.inputs import formats
from pipeline.inputs.archives import arrays, rows, tables, tars, zips
from pipeline.inputs.archives.member import DAMAGE, refusal_for, whole_archive
from pipeline.items import WHOLE, File, Item, Refusal
from stores.catalog import IGNORED

T = TypeVar("T")


class Guard(Protocol):
    """Runs a parser that a damaged file could crash, hang or swell. It may start the parser more than once."""

    def __call__(self, file: File, parse: Callable[[], Iterator[T]]) -> Iterator[T]: ...


def unguarded(file: File, parse: Callable[[], Iterator[T]]) -> Iterator[T]:
    return parse()


_READERS: dict[str, Callable[[File, BinaryIO], Iterator[Item]]] = {
    "zip": zips.members,
    "parquet": partial(rows.members, tables.open_parquet),
    "arrow": partial(rows.members, tables.open_arrow),
    "npz": partial(arrays.members, arrays.why_not_npz),
    "hdf5": partial(arrays.members, arrays.why_not_hdf5),
}
# Each gives the places where a span may begin, with the bytes since the place before.
_PLACES: dict[str, Callable[[BinaryIO], Iterator[tuple[int, int]]]] = {
    "zip": zips.places,
    "parquet": tables.parquet_places,
}


def members(file: File, stream: BinaryIO, guard: Guard, check_first: bool) -> Iterator[Item]:
    """Whole members count even if the archive is damaged. The damage is one more item, named as the archive is."""
    try:
        kind = _kind(file, stream)
        if kind == "tar":  # our own parser, whose memory is bounded, needs no guard
            items = tars.members(file, stream)
        elif kind in _READERS:
            items = guard(file, partial(_READERS[kind], file, stream))
        else:
            items = tars.compressed_members(file, stream, kind, check_first)
        is_empty = file.span == WHOLE
        for item in items:
            is_empty = False
            yield item
        if is_empty:
            raise Refusal("empty archive", IGNORED)
    except DAMAGE as error:
        yield whole_archive(file, refusal_for(error))


def cuts(file: File, stream: BinaryIO, part_bytes: int, guard: Guard) -> Iterator[int]:
    """Where spans of about this size begin. Some formats have none, and damage is for the spans to report."""
    with suppress(*DAMAGE):
        kind = _kind(file, stream)
        if kind != "tar" and kind not in _PLACES:
            return
        total = 0
        for place, size in tars.places(stream) if kind == "tar" else guard(file, partial(_PLACES[kind], stream)):
            total += size
            if total >= part_bytes:
                yield place
                total = 0


def _kind(file: File, stream: BinaryIO) -> str:
    stream.seek(0)
    kind = formats.archive_format(stream.read(formats.HEAD_BYTES), file.path) or "tar"
    stream.seek(0)
    return kind
