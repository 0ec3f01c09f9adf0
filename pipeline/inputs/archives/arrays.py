"""HDF5 and npz files. They are never extracted: their headers only tell a set of pictures from a sidecar."""

import zipfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from pipeline.inputs import formats, pixels
from pipeline.items import File, Item, Refusal
from stores.catalog import IGNORED

MOST_ARRAYS = 1000  # that are looked at in one file


def members(why_not: Callable[[BinaryIO], Refusal], file: File, stream: BinaryIO) -> Iterator[Item]:
    yield Item(file, file.path, file.size).refuse(why_not(stream))


def why_not_npz(stream: BinaryIO) -> Refusal:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist()[:MOST_ARRAYS]:
            with archive.open(info) as array:
                start = array.read(formats.PEEK_BYTES)
            if pixels.in_npy(start) or formats.has_picture_inside(start):
                return formats.must_be_unpacked(f"an npz file with pictures in {info.filename!r}")
    return Refusal("sidecar", IGNORED)


def why_not_hdf5(stream: BinaryIO) -> Refusal:
    import h5py

    names: list[str] = []

    def note(name: str) -> bool | None:  # anything but None ends the visit
        names.append(name)
        return True if len(names) == MOST_ARRAYS else None

    with h5py.File(stream) as file:
        file.visit(note)
        for name in names:
            if isinstance(array := file[name], h5py.Dataset) and _holds_pictures(array):
                return formats.must_be_unpacked(f"an HDF5 file with pictures in {name!r}")
    return Refusal("sidecar", IGNORED)


def _holds_pictures(array: Any) -> bool:
    """As pixels, or as the bytes of picture files."""
    if not array.size or array.external or array.is_virtual:
        return False
    if pixels.could_be(array.dtype.str, array.shape):
        return True
    if array.dtype == np.uint8 and array.ndim:
        start = array[(0,) * (array.ndim - 1) + (slice(formats.HEAD_BYTES),)]
    elif array.dtype.kind in "OSV":
        start = array[(0,) * array.ndim]
    else:
        return False
    return formats.has_picture_inside(np.asarray(start).tobytes()[: formats.PEEK_BYTES])
