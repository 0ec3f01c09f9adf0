"""Reading the members of a tar that is compressed with gzip, bzip2, xz or Zstandard.

A checksum comes after the members that it covers. So the file is read twice, and no damaged member is passed on.
"""

import io
import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from pipeline.inputs.archives import tar_headers, tars
from pipeline.inputs.archives.compressed import CHUNK_BYTES, Decompressed
from pipeline.inputs.archives.damage import CUT_OFF
from pipeline.inputs.archives.tar_headers import HeaderReader
from pipeline.items import File, Item, Refusal


class Verification(NamedTuple):
    """The result of the first pass over a compressed tar. Positions count the decompressed bytes."""

    damage: Refusal | None = None
    trusted_up_to: float = math.inf
    fails_after: float = math.inf  # where decompression raises an error


def members(file: File, source: BinaryIO, compression: str, verify_first: bool) -> Iterator[Item]:
    verification = _verify(source, compression) if verify_first else Verification()
    damage = verification.damage
    stream = tars.buffered(Decompressed(source, compression, verification.fails_after))
    try:
        for header in HeaderReader(stream, can_seek_back=False):
            if header.kind not in tar_headers.FOLDER_AND_LABEL_KINDS:
                item = tars.item_for(file, header, stream)
                if item.data and stream.tell() > verification.trusted_up_to:
                    item.refuse(Refusal(f"corrupt: its archive fails the {compression} check"))
                yield item
    except Refusal as refusal:
        damage = damage or refusal
    if damage:
        raise damage


def _verify(source: BinaryIO, compression: str) -> Verification:
    content = Decompressed(source, compression)
    stream = tars.buffered(content)
    has_sound_headers = _has_sound_headers(stream)
    while stream.read(CHUNK_BYTES):  # on to the last checksum
        pass

    if content.is_cut and has_sound_headers:
        return Verification(Refusal(CUT_OFF))
    if content.is_cut or content.error:  # damage can also hide the stream's end, and then it garbles the headers
        return Verification(
            damage=Refusal(f"corrupt: it fails the {compression} check ({content.error or 'it has no end'})"),
            trusted_up_to=content.verified_bytes,
            fails_after=content.decompressed_bytes if content.error else math.inf,
        )
    return Verification()


def _has_sound_headers(stream: io.BufferedReader) -> bool:
    """Whether the tar is undamaged up to its end, or up to where it is cut off."""
    try:
        return all(header.kind != tar_headers.ZEROS for header in HeaderReader(stream, can_seek_back=False))
    except Refusal as refusal:
        return str(refusal) == CUT_OFF
