"""Reading listed files. Each gives items that hold a picture's bytes and hash, or the reason that there are none."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, BinaryIO

from pipeline.inputs import formats, metadata
from pipeline.inputs.archives import reader
from pipeline.inputs.archives.member import refuse_non_picture
from pipeline.inputs.archives.reader import Guard, unguarded
from pipeline.inputs.remote import fetch
from pipeline.items import File, Item, Refusal, stamp_of, unreadable
from stores import pointers
from stores.catalog import IGNORED
from stores.keys import content_hash
from stores.names import full_path, unescape

SMALL_BYTES = 4 << 20  # a file up to this size is read whole, with no look at its start first
BUFFER_BYTES = 1 << 20
ATTEMPTS = 2  # to read a file that changes meanwhile
Content = bytes | BinaryIO  # the bytes of a single file, or the open stream of an archive


def read(files: Sequence[File], guard: Guard = unguarded, verify_first: bool = True) -> Iterator[Item]:
    """Yield one item for each file, or for each member if it is an archive.

    A caller that knows the hashes it wants may turn `verify_first` off, and save a pass over each compressed tar.
    """
    remote_files = [file for file in files if _is_fetched(file)]
    with closing(fetch.prefetch(remote_files)) as downloads:
        for file in files:
            for item in _items(file, downloads, guard, verify_first):
                if item.data:
                    item.content_hash = content_hash(item.data)
                yield item


def cuts(file: File, part_bytes: int, guard: Guard = unguarded) -> Iterator[int]:
    """Yield the points at which to cut an archive into spans of about this size. Any other file has none."""
    with suppress(OSError, Refusal):  # reading it will meet the same fault, and report it
        _, content = _open(file)
        if not isinstance(content, bytes):
            with content:
                yield from reader.cuts(file, content, part_bytes, guard)


def originals(rows: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
    """The bytes behind catalog rows, by content hash, for those files that are still there and unchanged."""
    hashes_by_file: dict[File, set[str]] = {}
    for row in rows:
        size = formats.MAX_BYTES if row["archive"] else row["size"]  # an archive's is large enough to be streamed
        file = File(row["source"], row["archive"] or row["path"], size, mtime=0, stamp=row["stamp"])
        hashes_by_file.setdefault(file, set()).add(row["content_hash"])
    found: dict[str, bytes] = {}
    for file, hashes in hashes_by_file.items():
        for item in read([file], verify_first=False):
            if item.content_hash in hashes:
                found[item.content_hash] = item.data
            if hashes <= found.keys():
                break
    return found


def _is_fetched(file: File) -> bool:
    return "://" in file.source and not file.problem


def _items(file: File, downloads: Iterator[Future[BinaryIO]], guard: Guard, verify_first: bool) -> Iterable[Item]:
    try:
        if _is_fetched(file):
            content = _content_of_stream(file, next(downloads).result())
        else:
            file, content = _open(file)
    except OSError as error:
        return [Item(file, file.path, file.size).refuse(unreadable(error))]
    except Refusal as refusal:
        return [Item(file, file.path, file.size).refuse(refusal)]
    if isinstance(content, bytes):
        return [_single_item(file, content)]
    return _archive_items(file, content, guard, verify_first)


def _single_item(file: File, data: bytes) -> Item:
    item = Item(file, file.path, len(data), data)
    if formats.image_format(data):
        return item
    return refuse_non_picture(item, formats.why_not_an_image(data, file.path), data)


def _archive_items(file: File, stream: BinaryIO, guard: Guard, verify_first: bool) -> Iterator[Item]:
    with stream:
        yield from reader.members(file, stream, guard, verify_first)


def _open(file: File) -> tuple[File, Content]:
    """The file's content, after its description as it is now: it may have changed since it was listed."""
    location = unescape(full_path(file.source, file.path))
    if file.problem:
        raise _refusal_for_problem(file, file.problem, location)
    if "://" in file.source:
        return file, _content_of_stream(file, fetch.open_object(location, file.size))
    if location.endswith(".dvc") and _is_missing_data(location.removesuffix(".dvc")):
        raise Refusal(pointers.DVC, retry=True)

    for _ in range(ATTEMPTS):
        content, info = _read_from_disk(file, location)
        stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        # An archive that grows meanwhile is safe to go on with: its old stamp makes the next run read it again.
        if stamp == file.stamp or not isinstance(content, bytes):
            return file, content
        file = file._replace(size=info.st_size, mtime=info.st_mtime_ns // 1000, stamp=stamp, fresh=True)
    raise Refusal("could not be read: it kept changing", retry=True)


def _refusal_for_problem(file: File, problem: str, location: str) -> Refusal:
    """For a file whose listing already showed that it cannot be read. It may be a link to data not yet fetched."""
    if not problem.startswith("could not be read"):
        return Refusal(problem, IGNORED)
    pointer = None
    if "://" not in file.source and _is_missing_data(location.removesuffix(".dvc")):
        pointer = pointers.DVC if location.endswith(".dvc") else pointers.describe_link(location)
    return Refusal(pointer or problem, retry=True)


def _is_missing_data(target: str) -> bool:
    """Whether the target of a DVC pointer or a git-annex link is missing, and may hold pictures."""
    return not os.path.exists(target) and not formats.is_sidecar(target)


def _read_from_disk(file: File, location: str) -> tuple[Content, os.stat_result]:
    """The content, and the file's state just after it was read."""
    descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
    try:
        data = os.read(descriptor, file.size) if file.size <= SMALL_BYTES else b""
        is_whole = len(data) == file.size
        if is_whole and (formats.image_format(data) or not formats.archive_format(data, file.path)):
            return data, os.fstat(descriptor)
        stream = open(os.dup(descriptor), "rb", buffering=BUFFER_BYTES)  # noqa: SIM115
        return _content_of_stream(file, stream), os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _content_of_stream(file: File, stream: BinaryIO) -> Content:
    """The stream itself for an archive, or the bytes of a picture or a small sidecar. Any other file is refused."""
    stream.seek(0)
    head = stream.read(formats.HEAD_BYTES)
    is_image = formats.image_format(head)
    if not is_image and formats.archive_format(head, file.path):
        return stream
    with stream:
        if not is_image and not metadata.may_describe_a_picture(file.path, file.size, file.fields):
            raise formats.why_not_an_image(head + stream.read(formats.PEEK_BYTES), file.path)
        formats.check_size(file.size)
        stream.seek(0)
        return stream.read(file.size + 1)
