"""Writes a shard as an ordinary HDF5 file whose datasets lie at known offsets, and parses its header.

h5py lays out an empty file once per shape. The data then goes in and comes out with plain system
calls, so h5py's global lock and its handling of full disks are never in the way.
"""

import errno
import fcntl
import functools
import io
import json
import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from stores.keys import KEY, digest

BLOCK = 4096  # the HDF5 user block, which holds our Layout, and the alignment that direct I/O needs
MAGIC = b"pool5 shard\n"
COLUMNS = {"keys": KEY, "checksums": np.dtype("<u8"), "scales": np.dtype("<f4")}


@dataclass(frozen=True)
class Layout:
    """A shard's header: what its features are, and where each of its datasets starts."""

    rows: int
    shape: tuple[int, ...]  # of one row of features
    dtype: str
    offsets: dict[str, int]  # in bytes, by the name of the dataset
    keys_hash: str = ""

    @property
    def columns(self) -> dict[str, np.dtype]:
        """The datasets beside the features. Only a uint8 shard has scales."""
        return {name: dtype for name, dtype in COLUMNS.items() if name in self.offsets}

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def file_bytes(self) -> int:
        return self.offsets["features"] + self.rows * self.row_bytes


@functools.lru_cache(maxsize=256)
def _empty_file(rows: int, shape: tuple[int, ...], dtype: str, columns: tuple[str, ...]) -> tuple[bytes, Layout]:
    """HDF5's own metadata for a shard of this size, and the layout that HDF5 chose."""
    import h5py

    def create(file: h5py.File, name: str, size: tuple[int, ...], kind: object, **options: object) -> h5py.Dataset:
        """A dataset whose space is allocated at once, and not filled."""
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        return file.create_dataset(name, size, kind, dcpl=settings, fill_time="never", **options)

    buffer = io.BytesIO()
    row_offsets: list[int] = []
    # Aligning the features, however few, also keeps HDF5 from tucking them into a gap among its own records.
    threshold = min(BLOCK, rows * math.prod(shape) * np.dtype(dtype).itemsize)
    options = {"userblock_size": BLOCK, "alignment_threshold": threshold, "alignment_interval": BLOCK}
    with h5py.File(buffer, "w", libver=("v110", "v110"), **options) as file:
        offsets = {name: create(file, name, (rows,), COLUMNS[name]).id.get_offset() for name in columns}
        # A fixed shape, early allocation and no filters give HDF5's "implicit" index: chunks end to end.
        features = create(file, "features", (rows, *shape), dtype, chunks=(1, *shape))
        features.id.chunk_iter(lambda chunk: row_offsets.append(chunk.byte_offset))
    start = row_offsets[0]
    layout = Layout(rows, shape, dtype, {**offsets, "features": start})
    metadata = buffer.getvalue()
    is_contiguous = row_offsets == list(range(start, layout.file_bytes, layout.row_bytes))
    if not is_contiguous or len(metadata) > start:
        raise RuntimeError(f"HDF5 {h5py.version.hdf5_version} laid out a shard in a way that cannot be mapped")
    return metadata, layout


def write(path: Path, features: np.ndarray, columns: dict[str, np.ndarray]) -> None:
    metadata, layout = _empty_file(len(features), features.shape[1:], features.dtype.name, tuple(columns))
    layout = replace(layout, keys_hash=digest(columns["keys"]))
    head = bytearray(metadata.ljust(layout.offsets["features"], b"\0"))  # all that comes before the features
    header = MAGIC + json.dumps(asdict(layout)).encode()
    head[:BLOCK] = header.ljust(BLOCK)
    for name, values in columns.items():
        data = values.astype(COLUMNS[name]).tobytes()
        start = layout.offsets[name]
        head[start : start + len(data)] = data
    body = features.reshape(-1).view(np.uint8)
    with path.open("wb") as file:
        file.write(head)
        file.flush()
        written = _write_direct(file.fileno(), body, len(head))
        file.seek(len(head) + written)
        file.write(body[written:].data)


def _write_direct(descriptor: int, data: np.ndarray, offset: int) -> int:
    """Write the whole blocks of `data` with direct I/O, which saves a copy. Return how many bytes were written."""
    if not hasattr(os, "O_DIRECT") or offset % BLOCK or data.ctypes.data % BLOCK:
        return 0
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        whole_blocks = data[: len(data) // BLOCK * BLOCK]
        return os.pwrite(descriptor, whole_blocks.data, offset)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EFAULT):  # this file system or this memory has no direct I/O
            return 0
        raise
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def parse_header(block: bytes) -> Layout:
    """Raises ValueError for anything but a well-formed header."""
    try:
        fields = json.loads(block.removeprefix(MAGIC))
        layout = Layout(**{**fields, "shape": tuple(fields["shape"])})
        if min(layout.file_bytes, layout.offsets["keys"], layout.offsets["checksums"]) > 0:
            return layout
    except (ValueError, TypeError, KeyError, SyntaxError):
        pass
    raise ValueError("its header is unreadable")
