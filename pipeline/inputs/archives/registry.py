"""The table of archive formats that pool5 reads. A new format is one entry here and one module in this folder.

The module defines `members(file, stream)`, which yields an item for each member. It may also define
`cut_points(stream)`, which lets several workers share one large archive. `zips.py` has both.
"""

from typing import NamedTuple


class ArchiveFormat(NamedTuple):
    """How to recognise an archive format, and which module reads it."""

    module: str  # named and not imported, because the readers import this table through `formats.py`
    signature: bytes | None  # a regular expression for the file's start; with None, the suffix alone decides
    suffixes: list[str]  # in lower case, with no dot in front


ARCHIVE_FORMATS = {
    "tar": ArchiveFormat(
        module="tars",
        signature=rb".{257}ustar",
        suffixes=["tar", "tgz", "tbz", "tbz2", "txz", "tzst", "tar.gz", "tar.bz2", "tar.xz", "tar.zst", "tar.zstd"],
    ),
    "zip": ArchiveFormat(module="zips", signature=rb"PK\x03\x04|PK\x05\x06", suffixes=["zip"]),
    "parquet": ArchiveFormat(module="parquet", signature=rb"PAR1", suffixes=["parquet"]),
    "arrow": ArchiveFormat(module="arrow", signature=rb"ARROW1\0\0", suffixes=["arrow", "arrows", "feather", "ipc"]),
}
