"""Tar members as a stream. The standard library's reader takes longer over a header than we do over an image."""

import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from pipeline.items import WHOLE, Refusal, Span

BLOCK = 512
_EMPTY = bytes(BLOCK)
_MAX_EXTENSION = 1 << 20
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|linkpath|size)=([^\n]*)")
CUT_OFF = "truncated: the archive is cut off"


class Member(NamedTuple):
    name: bytes
    size: int
    kind: bytes  # the type flag
    link: bytes
    end: int = 0  # where the next member's headers begin


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:], "big") if field[0] == 0x80 else int(field.partition(b"\0")[0].strip() or b"0", 8)


def _padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _parse(header: bytes) -> Member:
    try:
        size, checksum = _number(header[124:136]), _number(header[148:156])
    except ValueError:
        size = checksum = -1
    # The low half of Adler-32 is one plus the sum of the bytes. Tar counts its checksum field as spaces.
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * 32
    if size < 0 or (total - checksum) % 65521:
        raise Refusal("corrupt: the archive has a damaged header, and nothing after it can be found")
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return Member(name, size, header[156:157], header[157:257].partition(b"\0")[0] if header[157] else b"")


def members(stream: BinaryIO, span: Span = WHOLE) -> Iterator[Member]:
    """The caller may read each member's data, or some of it, from `stream`. Raises Refusal where the archive breaks."""
    at, ended, extra = span.start, False, {}
    stream.seek(min(at, 2**62))
    while len(header := stream.read(BLOCK)) == BLOCK:
        at += BLOCK
        if ended := header == _EMPTY:  # read on: archives get concatenated
            continue
        member = _parse(header)
        if member.kind in b"xLK" and member.size <= _MAX_EXTENSION:
            data = stream.read(member.size)
            if member.kind != b"x":
                extra[b"path" if member.kind == b"L" else b"linkpath"] = data.partition(b"\0")[0]
            elif b"path=" in data or b"size=" in data:
                extra.update(_PAX_FIELD.findall(data))
        elif member.kind != b"g":
            if extra:
                size = int(extra[b"size"]) if extra.get(b"size", b"").isdigit() else member.size
                member = Member(extra.get(b"path", member.name), size, member.kind, extra.get(b"linkpath", member.link))
                extra = {}
            yield member._replace(end=at + _padded(member.size))
        at += _padded(member.size)
        if span.stop is not None and at >= span.stop:
            return
        stream.seek(min(at, 2**62))
    if not ended:
        raise Refusal(CUT_OFF)
