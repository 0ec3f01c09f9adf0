"""Telling whether an HDF5 or npz file holds pictures or is a sidecar. Pictures are never extracted from these files."""

import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from pipeline.inputs import formats, pixels
from pipeline.items import File, Item, Refusal
from stores.catalog import IGNORED

MOST_ARRAYS = 1000  # that are looked at in one file
BYTES_KINDS = "OSV"  # NumPy's kinds for objects, byte strings and raw data


def npz_items(file: File, stream: BinaryIO) -> Iterator[Item]:
    yield Item(file, file.path, file.size).refuse(refusal_for_npz(stream))


def hdf5_items(file: File, stream: BinaryIO) -> Iterator[Item]:
    yield Item(file, file.path, file.size).refuse(_refusal_for_hdf5(stream))


def refusal_for_npz(stream: BinaryIO) -> Refusal:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist()[:MOST_ARRAYS]:
            with archive.open(info) as array:
                start = array.read(formats.PEEK_BYTES)
            if pixels.npy_may_hold_pictures(start) or formats.has_picture_inside(start):
                return formats.unpack_refusal(f"an npz file with pictures in {info.filename!r}")
    return Refusal(formats.SIDECAR, IGNORED)


def _refusal_for_hdf5(stream: BinaryIO) -> Refusal:
    import h5py

    names: list[str] = []

    def collect(name: str) -> bool | None:  # anything but None ends the visit
        names.append(name)
        return True if len(names) == MOST_ARRAYS else None

    with h5py.File(stream) as file:
        file.visit(collect)
        for name in names:
            entry = file[name]
            if isinstance(entry, h5py.Dataset) and _holds_pictures(entry):
                return formats.unpack_refusal(f"an HDF5 file with pictures in {name!r}")
    return Refusal(formats.SIDECAR, IGNORED)


def _holds_pictures(dataset: Any) -> bool:
    """Whether an HDF5 dataset holds pixels, or the bytes of picture files."""
    if not dataset.size or dataset.external or dataset.is_virtual:
        return False
    if pixels.may_hold_pictures(dataset.dtype.str, dataset.shape):
        return True
    first_element = (0,) * dataset.ndim
    if dataset.dtype == np.uint8 and dataset.ndim:
        start_of_first_row = (*first_element[:-1], slice(formats.HEAD_BYTES))
        start = dataset[start_of_first_row]
    elif dataset.dtype.kind in BYTES_KINDS:
        start = dataset[first_element]
    else:
        return False
    return formats.has_picture_inside(np.asarray(start).tobytes())
