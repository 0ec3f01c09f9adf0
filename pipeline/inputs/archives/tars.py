"""Reading the members of an uncompressed tar. A span counts bytes."""

import io
import os
import posixpath
from collections.abc import Iterator
from typing import Any, BinaryIO

from pipeline.inputs.archives import tar_headers
from pipeline.inputs.archives.member import member_path, read_member, refused_member, whole_archive
from pipeline.inputs.archives.tar_headers import HeaderReader, TarHeader
from pipeline.items import File, Item, Refusal
from stores.catalog import IGNORED

BUFFER_BYTES = 256 << 10


def members(file: File, stream: BinaryIO) -> Iterator[Item]:
    stream = buffered(stream)
    for header in HeaderReader(stream, file.span):
        if header.kind not in tar_headers.FOLDER_AND_LABEL_KINDS:
            yield item_for(file, header, stream)


def cut_points(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    """Yield the end of each member, with the bytes since the end of the one before."""
    previous_end = 0
    for header in HeaderReader(buffered(stream)):
        if header.kind != tar_headers.ZEROS:
            yield header.end, header.end - previous_end
            previous_end = header.end


def item_for(file: File, header: TarHeader, stream: BinaryIO) -> Item:
    """The item for a header. The stream must be at the start of the member's data."""
    name = os.fsdecode(header.name)
    if header.kind in tar_headers.FILE_KINDS:
        return read_member(file, name, header.size, stream.read)
    if header.kind in tar_headers.LINK_KINDS:
        return _link_item(file, name, header)
    if header.kind == tar_headers.ZEROS:
        zeros = f"{header.size:,} zeros at byte {header.end - header.size:,}"
        return whole_archive(file, Refusal(f"truncated: the archive has {zeros}, in place of members"))
    if header.kind == tar_headers.GNU_SPARSE_FILE:
        return refused_member(file, name, 0, Refusal("unsupported format: sparse member"))
    return refused_member(file, name, 0, Refusal("not a regular file", IGNORED))


def _link_item(file: File, name: str, header: TarHeader) -> Item:
    """A link stays refused unless its target turns up once all the archive's rows are together."""
    item = refused_member(file, name, 0, Refusal("link to nothing in its archive", IGNORED))
    target = os.fsdecode(header.link_target)
    if header.kind == tar_headers.SYMBOLIC_LINK:  # a hard link's target starts from the archive's root
        target = posixpath.join(posixpath.dirname(name), target)
    item.link = member_path(file, target)
    return item


def buffered(stream: Any) -> io.BufferedReader:
    """The stream with a buffer, which `HeaderReader` needs in order to look ahead."""
    return stream if isinstance(stream, io.BufferedReader) else _NonClosingBuffer(stream, BUFFER_BYTES)


class _NonClosingBuffer(io.BufferedReader):
    """A buffer that leaves its stream open when it is dropped."""

    def close(self) -> None:
        pass
