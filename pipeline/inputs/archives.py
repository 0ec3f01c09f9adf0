"""The members of tar, zip and Parquet files, streamed and never unpacked to disk."""

import importlib
import lzma
import os
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.inputs import formats, system_folders, tar
from pipeline.items import WHOLE, File, Item, Refusal, Span, unreadable
from stores.catalog import IGNORED
from stores.names import escape

IMAGE_COLUMNS = ("jpg", "jpeg", "png", "webp", "image", "img", "image_bytes", "bytes")
PIECES_OF_A_GROUP = 4  # a span that begins inside a Parquet row group must read the rows before it too
_DAMAGE = (
    NotImplementedError,
    OSError,
    EOFError,
    ValueError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def members(file: File, stream: BinaryIO) -> Iterator[Item]:
    """Whole members count even if the archive is damaged. The damage is one more item, named as the archive is."""
    try:
        kind = _kind(file, stream)
        if kind not in _READERS:
            stream, kind = importlib.import_module(kind).open(stream), "tar"
        is_empty = file.span == WHOLE
        for item in _READERS[kind](file, stream):
            is_empty = False
            yield item
        if not is_empty:
            return
        refusal = Refusal("empty archive", IGNORED)
    except Refusal as error:
        refusal = error
    except _DAMAGE as error:
        refusal = _refusal(error)
    yield Item(file, file.path, file.size, in_archive=True).refuse(refusal)


def cuts(file: File, stream: BinaryIO, part_bytes: int) -> Iterator[int]:
    """Where spans of about this size begin. A compressed tar has none, and damage is for the last span to report."""
    with suppress(Refusal, *_DAMAGE):
        if (kind := _kind(file, stream)) in _PLACES:
            total = 0
            for place, size in _PLACES[kind](stream):
                total += size
                if total >= part_bytes:
                    yield place
                    total = 0


def _kind(file: File, stream: BinaryIO) -> str:
    stream.seek(0)
    kind = formats.archive_format(stream.read(formats.HEAD_BYTES), file.path) or "tar"
    stream.seek(0)
    return kind


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, MemoryError | ConnectionError) or getattr(error, "errno", None) not in (None, 22):
        return unreadable(error)  # EINVAL (22) is a seek to an offset that a damaged archive gave
    if isinstance(error, EOFError) or "magic bytes not found" in str(error) or "not a zip file" in str(error):
        return Refusal(tar.CUT_OFF)
    return Refusal(f"corrupt: {' '.join(str(error).split())}")


def _path(file: File, name: str) -> str:
    if "/" in name or not name:
        name = posixpath.normpath("/" + name).lstrip("/") or "unnamed"
    return f"{file.path}/{escape(name)}"


def _member(file: File, name: str, size: int, read: Callable[[int], bytes]) -> Item:
    item = Item(file, _path(file, name), size, in_archive=True)
    if system_folders.holds(name):
        return item.refuse(Refusal(system_folders.REASON, IGNORED))
    wanted = size if size <= formats.MAX_BYTES else formats.HEAD_BYTES
    data = read(wanted)
    try:
        if not formats.image_format(data):
            raise formats.why_not_an_image(data[: formats.HEAD_BYTES], item.path)
        formats.check_size(size)
        if len(data) < size:
            raise Refusal("truncated: the archive ends inside it")
    except Refusal as refusal:
        return item.refuse(refusal)
    item.data = data
    return item


def _tar(file: File, stream: BinaryIO) -> Iterator[Item]:
    for member in tar.members(stream, file.span):
        name = os.fsdecode(member.name)
        if member.kind in b"0\x007":
            yield _member(file, name, member.size, stream.read)
        elif member.kind not in b"5DV":  # folders and labels
            item = Item(file, _path(file, name), 0, in_archive=True)
            if member.kind in b"12":
                folder = posixpath.dirname(name) if member.kind == b"2" else ""
                item.link = _path(file, posixpath.join(folder, os.fsdecode(member.link)))
            reason = "link to nothing in its archive" if item.link else "not a regular file"
            yield item.refuse(
                Refusal("unsupported format: sparse member") if member.kind == b"S" else Refusal(reason, IGNORED)
            )


def _tar_places(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each place where a span may begin, and the bytes since the one before. So it is for the other kinds."""
    start = 0
    for member in tar.members(stream):
        yield member.end, member.end - start
        start = member.end


def _in_order(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return sorted(archive.infolist(), key=lambda info: info.header_offset)


def _zip_places(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    with zipfile.ZipFile(stream) as archive:
        yield from enumerate((info.compress_size for info in _in_order(archive)[:-1]), 1)


def _zip(file: File, stream: BinaryIO) -> Iterator[Item]:
    with zipfile.ZipFile(stream) as archive:
        for info in _in_order(archive)[slice(*file.span)]:
            if info.is_dir():
                continue
            try:
                with archive.open(info) as member:
                    item = _member(file, info.filename, info.file_size, member.read)
            except (RuntimeError, *_DAMAGE) as error:  # RuntimeError: encrypted, or an unknown compression
                item = Item(file, _path(file, info.filename), info.file_size, in_archive=True)
                why = "encrypted" if info.flag_bits & 1 else error
                item.refuse(
                    Refusal(f"unsupported format: {why}") if isinstance(error, RuntimeError) else _refusal(error)
                )
            yield item


def _bytes_of(value: Any) -> bytes | None:
    return value["bytes"] if isinstance(value, dict) else value


def _image_column(table: pq.ParquetFile) -> str:
    def holds_bytes(kind: pa.DataType) -> bool:  # plainly, or as Hugging Face datasets wrap them
        wrapped = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        return wrapped or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def shows_images(name: str) -> bool:
        first = [
            value for batch in islice(table.iter_batches(100, columns=[name]), 1) for value in batch[0].to_pylist()
        ]
        return any(formats.image_format(_bytes_of(value) or b"") for value in first)

    binary = [field.name for field in table.schema_arrow if holds_bytes(field.type)]
    likely = [name for name in binary if name.lower() in IMAGE_COLUMNS] or list(filter(shows_images, binary))
    if not likely:
        raise Refusal("sidecar: Parquet with no images", IGNORED)
    if len(likely) > 1:
        raise Refusal(f"unsupported format: any of its columns {', '.join(likely)} could hold the images")
    return likely[0]


def _row_groups(table: pq.ParquetFile) -> Iterator[tuple[int, pq.RowGroupMetaData]]:
    """Each group, after the number of its first row."""
    first = 0
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        yield first, group
        first += group.num_rows


def _parquet_places(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    table = pq.ParquetFile(stream)
    for first, group in _row_groups(table):
        for piece in range(1, PIECES_OF_A_GROUP + 1):
            if 0 < (place := first + group.num_rows * piece // PIECES_OF_A_GROUP) < table.metadata.num_rows:
                yield place, group.total_byte_size // PIECES_OF_A_GROUP


def _rows(table: pq.ParquetFile, columns: list[str], span: Span) -> Iterator[dict[str, Any]]:
    for number, (first, group) in enumerate(_row_groups(table)):
        if first + group.num_rows <= span.start:
            continue
        for batch in table.iter_batches(32, [number], columns, use_threads=False):
            if span.stop is not None and first >= span.stop:
                return
            stop = None if span.stop is None else span.stop - first
            yield from batch[max(0, span.start - first) : stop].to_pylist()
            first += len(batch)


def _parquet(file: File, stream: BinaryIO) -> Iterator[Item]:
    table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    image = _image_column(table)
    columns = [name for name in (image, "key", "error_message") if name in table.schema_arrow.names]
    for number, row in enumerate(_rows(table, columns, file.span), file.span.start):
        name = str(number if row.get("key") is None else row["key"])
        data = _bytes_of(row[image])
        if data is None:
            why = f": {row['error_message']}" if row.get("error_message") else ""
            yield Item(file, _path(file, name), 0, in_archive=True).refuse(Refusal(f"download failed{why}"))
        else:
            yield _member(file, name, len(data), lambda count, data=data: data[:count])  # type: ignore[misc]


_READERS = {"tar": _tar, "zip": _zip, "parquet": _parquet}
_PLACES = {"tar": _tar_places, "zip": _zip_places, "parquet": _parquet_places}
