"""Making the item for one member of an archive. The readers of all formats use these functions."""

import io
import posixpath
from collections.abc import Callable

from pipeline.inputs import formats, metadata, system_folders
from pipeline.inputs.archives import arrays
from pipeline.inputs.archives.damage import PARSER_ERRORS, refusal_for
from pipeline.items import File, Item, Refusal
from stores.catalog import IGNORED
from stores.names import escape

LARGEST_SIZE = 2**63 - 1  # that the catalog can hold; a damaged header may claim more


def read_member(file: File, name: str, size: int, read: Callable[[int], bytes]) -> Item:
    """The item for a member of `file`: with its bytes if it is a whole picture, and otherwise with the reason.

    `read(count)` gives that many bytes from the member's start. It is called at most once, before this returns.
    """
    item = _new_item(file, name, size)
    if system_folders.is_inside_one(name):
        return item.refuse(Refusal(formats.SYSTEM_FILE, IGNORED))
    data = read(size if size <= formats.MAX_BYTES else formats.HEAD_BYTES)
    if not formats.image_format(data):
        return refuse_non_picture(item, _why_not_an_image(data, item.path), data)
    try:
        formats.check_size(size)
    except Refusal as refusal:
        return item.refuse(refusal)
    if len(data) < size:
        return item.refuse(Refusal("truncated: the archive ends inside it"))
    item.data = data
    return item


def refused_member(file: File, name: str, size: int, refusal: Refusal) -> Item:
    """The item for a member that cannot be read."""
    return _new_item(file, name, size).refuse(refusal)


def whole_archive(file: File, refusal: Refusal) -> Item:
    """The item that reports a fault of the archive itself."""
    return Item(file, file.path, file.size, in_archive=True).refuse(refusal)


def member_path(file: File, name: str) -> str:
    """The member's path in the catalog. No `..` in its name leads out of the archive."""
    if "/" in name or not name:
        name = posixpath.normpath("/" + name).lstrip("/") or "unnamed"
    return f"{file.path}/{escape(name)}"


def refuse_non_picture(item: Item, refusal: Refusal, data: bytes) -> Item:
    """Refuse a file or a member that is no picture. The item of a sidecar keeps the metadata that is in it."""
    item.refuse(refusal)
    extra_fields = item.file.fields
    if item.reason == formats.SIDECAR and metadata.may_describe_a_picture(item.path, item.size, extra_fields):
        try:
            item.metadata = metadata.from_sidecar(item.path, data, extra_fields)
            item.is_sidecar = True
        except (ValueError, RecursionError):
            item.reason = metadata.UNREADABLE
    return item


def _new_item(file: File, name: str, size: int) -> Item:
    return Item(file, member_path(file, name), min(size, LARGEST_SIZE), in_archive=True)


def _why_not_an_image(data: bytes, path: str) -> Refusal:
    is_npz = data.startswith(b"PK") and formats.archive_format(data, path) == "npz"
    if not is_npz:
        return formats.why_not_an_image(data, path)
    try:  # WebDataset keeps embeddings in npz members
        return arrays.refusal_for_npz(io.BytesIO(data))
    except PARSER_ERRORS as error:
        return refusal_for(error)
