"""The members of a tar, plain or compressed."""

import io
import math
import os
import posixpath
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from pipeline.inputs.archives import tar_headers
from pipeline.inputs.archives.compressed import CHUNK_BYTES, Decompressed
from pipeline.inputs.archives.member import CUT_OFF, member, path_of, refused, whole_archive
from pipeline.inputs.archives.tar_headers import Headers, Member
from pipeline.items import File, Item, Refusal
from stores.catalog import IGNORED


class Verdict(NamedTuple):
    """What a first pass learned about a compressed tar. Places count the bytes of the tar itself."""

    damage: Refusal | None = None
    trusted: float = math.inf  # up to here
    fails_after: float = math.inf


def members(file: File, stream: BinaryIO) -> Iterator[Item]:
    stream = _buffered(stream)
    for header in Headers(stream, file.span):
        if header.kind not in tar_headers.FOLDER_AND_LABEL_KINDS:
            yield _item(file, header, stream)


def places(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    start = 0
    for header in Headers(_buffered(stream)):
        if header.kind != tar_headers.HOLE:
            yield header.end, header.end - start
            start = header.end


def compressed_members(file: File, source: BinaryIO, kind: str, check_first: bool) -> Iterator[Item]:
    """A checksum comes after the members that it covers. So the file is read twice, and no wrong member gets out."""
    damage, trusted, fails_after = _check(source, kind) if check_first else Verdict()
    stream = _buffered(Decompressed(source, kind, fails_after))
    try:
        for header in Headers(stream, can_seek_back=False):
            if header.kind not in tar_headers.FOLDER_AND_LABEL_KINDS:
                item = _item(file, header, stream)
                if item.data and stream.tell() > trusted:
                    item.refuse(Refusal(f"corrupt: its archive fails the {kind} check"))
                yield item
    except Refusal as refusal:
        damage = damage or refusal
    if damage:
        raise damage


def _check(source: BinaryIO, kind: str) -> Verdict:
    content = Decompressed(source, kind)
    stream = _buffered(content)
    try:
        is_sound = all(header.kind != tar_headers.HOLE for header in Headers(stream, can_seek_back=False))
    except Refusal as refusal:
        is_sound = str(refusal) == CUT_OFF
    while stream.read(CHUNK_BYTES):
        pass
    if content.is_cut and is_sound:
        return Verdict(Refusal(CUT_OFF))
    if content.is_cut or content.error:  # damage can also hide the stream's end, and then it garbles the headers
        damage = Refusal(f"corrupt: it fails the {kind} check ({content.error or 'it has no end'})")
        return Verdict(damage, content.verified, content.total if content.error else math.inf)
    return Verdict()


class _Buffered(io.BufferedReader):
    """A buffer that leaves its stream open when it is dropped."""

    def close(self) -> None:
        pass


def _buffered(stream: Any) -> io.BufferedReader:
    return stream if isinstance(stream, io.BufferedReader) else _Buffered(stream, CHUNK_BYTES)


def _item(file: File, header: Member, stream: BinaryIO) -> Item:
    name = os.fsdecode(header.name)
    if header.kind in tar_headers.REGULAR_KINDS:
        return member(file, name, header.size, stream.read)
    if header.kind == tar_headers.HOLE:
        where = f"{header.size:,} zeros at byte {header.end - header.size:,}"
        return whole_archive(file, Refusal(f"truncated: the archive has {where}, in place of members"))
    if header.kind == tar_headers.SPARSE:
        return refused(file, name, 0, Refusal("unsupported format: sparse member"))
    if header.kind not in (tar_headers.HARD_LINK, tar_headers.SYMBOLIC_LINK):
        return refused(file, name, 0, Refusal("not a regular file", IGNORED))
    item = refused(file, name, 0, Refusal("link to nothing in its archive", IGNORED))  # until the target is found
    folder = posixpath.dirname(name) if header.kind == tar_headers.SYMBOLIC_LINK else ""
    item.link = path_of(file, posixpath.join(folder, os.fsdecode(header.link)))
    return item
