"""Reading an archive of any format, by calling the module that `registry.py` names for it."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, Protocol, TypeVar

from pipeline.inputs import formats
from pipeline.inputs.archives import arrays, compressed_tars
from pipeline.inputs.archives.compressed import COMPRESSIONS
from pipeline.inputs.archives.damage import PARSER_ERRORS, refusal_for
from pipeline.inputs.archives.member import whole_archive
from pipeline.inputs.archives.registry import ARCHIVE_FORMATS
from pipeline.items import WHOLE, File, Item, Refusal
from stores.catalog import IGNORED

T = TypeVar("T")

_MODULES = {name: importlib.import_module(f"{__package__}.{entry.module}") for name, entry in ARCHIVE_FORMATS.items()}
_MEMBERS: dict[str, Callable[[File, BinaryIO], Iterator[Item]]] = {
    "npz": arrays.npz_items,
    "hdf5": arrays.hdf5_items,
    **{name: module.members for name, module in _MODULES.items()},
}
# Each yields the points at which a span may begin, with the bytes since the point before.
_CUT_POINTS: dict[str, Callable[[BinaryIO], Iterator[tuple[int, int]]]] = {
    name: module.cut_points for name, module in _MODULES.items() if hasattr(module, "cut_points")
}


class Guard(Protocol):
    """Runs a parser that a damaged file could crash, hang or swell. It may start the parser more than once."""

    def __call__(self, file: File, parse: Callable[[], Iterator[T]]) -> Iterator[T]: ...


def unguarded(file: File, parse: Callable[[], Iterator[T]]) -> Iterator[T]:
    return parse()


def members(file: File, stream: BinaryIO, guard: Guard, verify_first: bool) -> Iterator[Item]:
    """Yield an item for each member. Damage is one more item, with the archive's own path, after the whole members."""
    try:
        is_empty = file.span == WHOLE
        for item in _parse(file, stream, guard, verify_first):
            is_empty = False
            yield item
        if is_empty:
            raise Refusal("empty archive", IGNORED)
    except PARSER_ERRORS as error:
        yield whole_archive(file, refusal_for(error))


def cuts(file: File, stream: BinaryIO, part_bytes: int, guard: Guard) -> Iterator[int]:
    """Yield the points at which spans of about this size begin. Some formats have none."""
    with suppress(*PARSER_ERRORS):  # reading the spans will report the damage
        name = _detect_format(file, stream)
        if name not in _CUT_POINTS:
            return
        span_bytes = 0
        for point, size in _guarded(name, file, stream, _CUT_POINTS[name], guard):
            span_bytes += size
            if span_bytes >= part_bytes:
                yield point
                span_bytes = 0


def _parse(file: File, stream: BinaryIO, guard: Guard, verify_first: bool) -> Iterator[Item]:
    name = _detect_format(file, stream)
    if name in COMPRESSIONS:
        return compressed_tars.members(file, stream, name, verify_first)
    return _guarded(name, file, stream, partial(_MEMBERS[name], file), guard)


def _guarded(
    name: str, file: File, stream: BinaryIO, parse: Callable[[BinaryIO], Iterator[T]], guard: Guard
) -> Iterator[T]:
    def from_the_start() -> Iterator[T]:
        stream.seek(0)
        return parse(stream)

    if name == "tar":  # our own parser, whose memory is bounded, needs no guard
        return from_the_start()
    return guard(file, from_the_start)


def _detect_format(file: File, stream: BinaryIO) -> str:
    stream.seek(0)
    head = stream.read(formats.HEAD_BYTES)
    return formats.archive_format(head, file.path) or "tar"  # if it has just changed, that reader reports damage
