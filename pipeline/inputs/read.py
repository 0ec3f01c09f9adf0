"""From listed files to items that hold an image's bytes and hash, or the reason that they do not."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, BinaryIO

from pipeline.inputs import formats, metadata, remote
from pipeline.inputs.archives import reader
from pipeline.inputs.archives.member import refuse_other
from pipeline.inputs.archives.reader import Guard, unguarded
from pipeline.items import File, Item, Refusal, stamp_of, unreadable
from stores import pointers
from stores.catalog import IGNORED
from stores.keys import content_hash
from stores.names import full_path, unescape

SMALL_BYTES = 4 << 20  # read whole, with no look at the start first


def read(files: Sequence[File], guard: Guard = unguarded, check_first: bool = True) -> Iterator[Item]:
    """One item for each file, or for each member if it is an archive.

    A caller that knows the hashes it wants may turn `check_first` off, and save a pass over each compressed tar.
    """
    with closing(remote.prefetch(list(filter(_is_object, files)))) as fetched:
        for file in files:
            for item in _items(file, fetched, guard, check_first):
                if item.data:
                    item.content_hash = content_hash(item.data)
                yield item


def _items(file: File, fetched: Iterator[Future[BinaryIO]], guard: Guard, check_first: bool) -> Iterable[Item]:
    try:
        if _is_object(file):
            content = _content(file, next(fetched).result())
        else:
            file, content = _open(file)
        return [_item(file, content)] if isinstance(content, bytes) else _stream(file, content, guard, check_first)
    except OSError as error:
        return [Item(file, file.path, file.size).refuse(unreadable(error))]
    except Refusal as refusal:
        return [Item(file, file.path, file.size).refuse(refusal)]


def _is_object(file: File) -> bool:
    return "://" in file.source and not file.problem


def _item(file: File, data: bytes) -> Item:
    item = Item(file, file.path, len(data), data)
    return item if formats.image_format(data) else refuse_other(item, formats.why_not_an_image(data, file.path), data)


def _stream(file: File, stream: BinaryIO, guard: Guard, check_first: bool) -> Iterator[Item]:
    with stream:
        yield from reader.members(file, stream, guard, check_first)


def _check_fetched(location: str) -> None:
    """Refuse a git-annex link whose target is missing, and a DVC pointer whose file or folder is."""
    target = location.removesuffix(".dvc")
    if os.path.exists(target) or formats.is_sidecar(target):
        return
    if target != location:
        raise Refusal(pointers.DVC, retry=True)
    if pointer := pointers.describe_link(location):
        raise Refusal(pointer, retry=True)


def _open(file: File) -> tuple[File, bytes | BinaryIO]:
    """The bytes of a file (only the first of a large non-image), or an archive's stream."""
    if file.problem and not file.problem.startswith("could not be read"):
        raise Refusal(file.problem, IGNORED)
    location = unescape(full_path(file.source, file.path))
    if (file.problem or location.endswith(".dvc")) and "://" not in file.source:
        _check_fetched(location)
    if file.problem:
        raise Refusal(file.problem, retry=True)
    if "://" in file.source:
        return file, _content(file, remote.open_object(location, file.size))
    for _ in range(2):
        descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
        try:
            content: bytes | BinaryIO = os.read(descriptor, file.size) if file.size <= SMALL_BYTES else b""
            if len(content) != file.size or formats.archive_format(content, file.path):  # type: ignore[arg-type]
                content = _content(file, open(os.dup(descriptor), "rb", buffering=1 << 20))  # noqa: SIM115
            info = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        # An archive that grows under us is safe to go on with: its old stamp makes the next run read it again.
        if stamp == file.stamp or not isinstance(content, bytes):
            return file, content
        file = file._replace(size=info.st_size, mtime=info.st_mtime_ns // 1000, stamp=stamp, fresh=True)
    raise Refusal("could not be read: it kept changing", retry=True)


def _content(file: File, stream: BinaryIO) -> bytes | BinaryIO:
    stream.seek(0)
    head = stream.read(formats.HEAD_BYTES)
    is_image = formats.image_format(head)
    if not is_image and formats.archive_format(head, file.path):
        return stream
    with stream:
        if not is_image and not metadata.is_wanted(file.path, file.size, file.fields):
            raise formats.why_not_an_image(head + stream.read(formats.PEEK_BYTES), file.path)
        formats.check_size(file.size)
        stream.seek(0)
        return stream.read(file.size + 1)


def cuts(file: File, part_bytes: int, guard: Guard = unguarded) -> Iterator[int]:
    """Where to cut an archive into spans of about this size. Any other file has no such places."""
    with suppress(OSError, Refusal):  # reading it will meet the same fault, and report it
        _, content = _open(file)
        if not isinstance(content, bytes):
            with content:
                yield from reader.cuts(file, content, part_bytes, guard)


def originals(rows: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
    """The bytes behind catalog rows, by content hash, for those files that are still there and unchanged."""
    wanted: dict[File, set[str]] = {}
    for row in rows:
        size = formats.MAX_BYTES if row["archive"] else row["size"]  # large enough to be streamed
        file = File(row["source"], row["archive"] or row["path"], size, 0, row["stamp"])
        wanted.setdefault(file, set()).add(row["content_hash"])
    found: dict[str, bytes] = {}
    for file, hashes in wanted.items():
        for item in read([file], check_first=False):
            if item.content_hash in hashes:
                found[item.content_hash] = item.data
            if hashes <= found.keys():
                break
    return found
