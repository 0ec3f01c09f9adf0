"""What all formats share: the item for one member, and the words for damage."""

import errno
import io
import lzma
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Callable

import pyarrow as pa

from pipeline.inputs import formats, metadata, system_folders
from pipeline.inputs.archives import arrays
from pipeline.items import File, Item, Refusal, unreadable
from stores.catalog import IGNORED
from stores.names import escape

CUT_OFF = "truncated: the archive is cut off"
LARGEST_SIZE = 2**63 - 1  # that the catalog can hold; a damaged header may claim more
# What a parser may raise for a damaged file. `refusal_for` tells the faults of the disk and the machine from these.
DAMAGE = (
    Refusal,
    RuntimeError,
    OSError,
    EOFError,
    ValueError,
    LookupError,
    OverflowError,
    struct.error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)
_SIGNS_OF_A_CUT = ("magic bytes not found", "not a zip file", "Expected to be able to read", "Expected to read")


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    code = getattr(error, "errno", None)
    # EINVAL is a seek to an offset that a damaged archive gave.
    if isinstance(error, MemoryError | ConnectionError) or code not in (None, errno.EINVAL):
        return unreadable(error)
    if isinstance(error, EOFError) or any(sign in str(error) for sign in _SIGNS_OF_A_CUT):
        return Refusal(CUT_OFF)
    return Refusal(f"corrupt: {' '.join(str(error).split())}")


def whole_archive(file: File, refusal: Refusal) -> Item:
    """A row about the archive itself."""
    return Item(file, file.path, file.size, in_archive=True).refuse(refusal)


def path_of(file: File, name: str) -> str:
    if "/" in name or not name:
        name = posixpath.normpath("/" + name).lstrip("/") or "unnamed"
    return f"{file.path}/{escape(name)}"


def refused(file: File, name: str, size: int, refusal: Refusal) -> Item:
    return _item(file, name, size).refuse(refusal)


def _item(file: File, name: str, size: int) -> Item:
    return Item(file, path_of(file, name), min(size, LARGEST_SIZE), in_archive=True)


def member(file: File, name: str, size: int, read: Callable[[int], bytes]) -> Item:
    """`read` is called at most once, for that many bytes from the member's start."""
    item = _item(file, name, size)
    if system_folders.holds(name):
        return item.refuse(Refusal(system_folders.REASON, IGNORED))
    data = read(size if size <= formats.MAX_BYTES else formats.HEAD_BYTES)
    try:
        if not formats.image_format(data):
            return refuse_other(item, _why_not_an_image(data, item.path), data)
        formats.check_size(size)
        if len(data) < size:
            raise Refusal("truncated: the archive ends inside it")
    except Refusal as refusal:
        return item.refuse(refusal)
    item.data = data
    return item


def refuse_other(item: Item, refusal: Refusal, data: bytes) -> Item:
    """For a file that is no picture. A sidecar keeps what it says of one."""
    item.refuse(refusal)
    fields = item.file.fields
    if item.reason == "sidecar" and metadata.is_wanted(item.path, item.size, fields):
        try:
            item.described = metadata.of_sidecar(item.path, data, fields)
            item.is_sidecar = True
        except (ValueError, RecursionError):
            item.reason = metadata.UNREADABLE
    return item


def _why_not_an_image(data: bytes, path: str) -> Refusal:
    if not data.startswith(b"PK") or formats.archive_format(data, path) != "npz":
        return formats.why_not_an_image(data, path)
    try:  # WebDataset keeps embeddings so
        return arrays.why_not_npz(io.BytesIO(data))
    except DAMAGE as error:
        return refusal_for(error)
