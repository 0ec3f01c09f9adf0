"""Shards of feature arrays: HDF5 files that are written once and have a checksum for each row."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from stores import hdf5
from stores.errors import damaged
from stores.files import atomic_path, is_local, stale_as_missing, version_of
from stores.keys import KEY, Hashes, as_keys, digest

_INFINITY_BITS = 0x7C00  # of a float16
_NEGATIVE_INFINITY_BITS = 0xFC00


class NonFinite(ValueError):
    """Nothing was written, as the rows in the mask `bad` hold an infinity or a NaN."""

    def __init__(self, bad: np.ndarray) -> None:
        super().__init__(f"{bad.sum()} rows of features are not finite")
        self.bad = bad


@dataclass(frozen=True)
class Rows:
    """Rows of one feature set. With `scales`, `features` is uint8 and row i stands for features[i] * scales[i]."""

    keys: np.ndarray
    checksums: np.ndarray
    features: np.ndarray
    scales: np.ndarray | None = None

    def __getitem__(self, index: np.ndarray) -> "Rows":
        scales = None if self.scales is None else self.scales[index]
        return Rows(self.keys[index], self.checksums[index], self.features[index], scales)

    def checksum(self, row: int) -> int:
        # Seeded by the key and the scale, so that right numbers under a wrong key fail too.
        label = self.keys[row] + (b"" if self.scales is None else self.scales[row].tobytes())
        return xxhash.xxh3_64_intdigest(self.features[row].data, xxhash.xxh3_64_intdigest(label))

    def is_sound(self) -> np.ndarray:
        """A mask of the rows that pass their checksums."""
        return self.computed_checksums() == self.checksums

    def computed_checksums(self) -> np.ndarray:
        """`checksum` for all rows, with no Python code run for each."""
        labels = self.keys.tolist()
        if self.scales is not None:
            scale_bytes = self.scales.view("V4").tolist()
            labels = map(bytes.__add__, labels, scale_bytes)
        seeds = map(xxhash.xxh3_64_intdigest, labels)
        return np.fromiter(map(xxhash.xxh3_64_intdigest, self.features, seeds), np.uint64, len(self.keys))

    def save(self, folder: Path) -> Path:
        """Write the rows as a shard, with the checksums that they have."""
        columns = {"keys": self.keys, "checksums": self.checksums}
        if self.scales is not None:
            columns["scales"] = self.scales
        path = folder / f"{digest(self.keys)}.h5"
        with atomic_path(path) as temporary:
            hdf5.write(temporary, self.features, columns)
        return path


class Inspection(NamedTuple):
    """What a full check of one shard found."""

    problem: str | None
    keys: np.ndarray | None = None  # all of them, if there is no problem
    sound_rows: Rows | None = None  # of an array shard, as far as any can be read


def write_shard(folder: Path, hashes: Hashes, features: np.ndarray, scales: np.ndarray | None = None) -> Path:
    """Checksum new features and write them as a shard. Raises NonFinite for an infinity or a NaN."""
    dtype = np.float16 if scales is None else np.uint8
    if features.dtype != dtype or len(features) != len(hashes):
        raise ValueError("a shard takes one float16 row, or one uint8 row and its scale, per hash")
    scales = None if scales is None else scales.astype(np.float32)
    rows = Rows(as_keys(hashes), np.empty(len(features), np.uint64), np.ascontiguousarray(features), scales)
    bad = np.zeros(len(features), bool) if scales is None else ~np.isfinite(scales)
    for row in range(len(features)):  # one loop for both steps, while the row is in the CPU's cache
        rows.checksums[row] = rows.checksum(row)
        if scales is None:
            bad[row] = not _is_finite(rows.features[row])
    if bad.any():
        raise NonFinite(bad)
    return rows.save(folder)


def _is_finite(values: np.ndarray) -> bool:
    """float16 arithmetic is slow in NumPy, so this compares bits. Infinities and NaNs are each sign's largest."""
    largest = values.view(np.uint16).max()
    if largest < _INFINITY_BITS:  # no value is negative, either
        return True
    largest_positive = values.view(np.int16).max()
    return largest < _NEGATIVE_INFINITY_BITS and largest_positive < _INFINITY_BITS


class ArrayShard:
    """One HDF5 file of an array set. Opening it reads only its header, and no file descriptor stays open."""

    suffix = ".h5"

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as descriptor:
            header = os.pread(descriptor, hdf5.BLOCK, 0)
            self.size = os.fstat(descriptor).st_size
        try:
            self.layout = hdf5.parse_header(header)
        except ValueError as error:
            raise damaged(path, error) from None
        self._check_size(self.size)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        with stale_as_missing():
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def _check_size(self, size: int) -> None:
        if size != self.layout.file_bytes:
            raise damaged(self.path, f"it has {size:,} bytes and should have {self.layout.file_bytes:,}")

    @cached_property
    def keys(self) -> np.ndarray:
        with self._opened() as descriptor:
            keys = self._column(descriptor, "keys", 0, self.layout.rows)
        if digest(keys) != self.layout.keys_hash:
            raise damaged(self.path, "its keys fail their checksum")
        return keys

    def scales(self) -> np.ndarray:
        with self._opened() as descriptor:
            return self._column(descriptor, "scales", 0, self.layout.rows)

    def _column(self, descriptor: int, name: str, start: int, stop: int) -> np.ndarray:
        values = np.empty(stop - start, hdf5.COLUMNS[name])
        self._read_into(descriptor, values, self.layout.offsets[name] + start * values.itemsize)
        return values

    def _read_into(self, descriptor: int, array: np.ndarray, offset: int) -> None:
        if os.preadv(descriptor, [array.view(np.uint8).data], offset) != array.nbytes:
            raise damaged(self.path, "it is shorter than its header says")

    def map(self) -> Rows:
        """All the rows, memory-mapped. Their checksums are not checked."""
        data = _map(self.path)
        self._check_size(len(data))
        return _view(data, self.layout, self.layout.rows)

    def take(self, rows: np.ndarray) -> Rows:
        """A checked copy of these rows, made by plain reads."""
        layout = self.layout
        features = np.empty((len(rows), *layout.shape), layout.dtype)
        lowest = int(rows.min())
        stop = int(rows.max()) + 1
        gaps = np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1
        with self._opened() as descriptor:
            columns = {name: self._column(descriptor, name, lowest, stop)[rows - lowest] for name in layout.columns}
            for start, end in pairwise([0, *gaps.tolist(), len(rows)]):  # consecutive rows come in one read
                offset = layout.offsets["features"] + int(rows[start]) * layout.row_bytes
                self._read_into(descriptor, features[start:end], offset)
        taken = Rows(features=features, **columns)
        if not taken.is_sound().all():
            raise damaged(self.path, "a row fails its checksum")
        return taken

    @staticmethod
    def write(folder: Path, pieces: Sequence[Rows]) -> Path:
        """Write these rows as one new shard."""
        keys = np.concatenate([piece.keys for piece in pieces])
        checksums = np.concatenate([piece.checksums for piece in pieces])
        features = np.concatenate([piece.features for piece in pieces])
        scales = [piece.scales for piece in pieces if piece.scales is not None]
        return Rows(keys, checksums, features, np.concatenate(scales) if scales else None).save(folder)

    @staticmethod
    def salvage_keys(path: Path) -> np.ndarray | None:
        """All the keys of a file that may be damaged, or None if they cannot be trusted."""
        with path.open("rb") as file:
            try:
                layout = hdf5.parse_header(file.read(hdf5.BLOCK))
            except ValueError:
                return None
        start = layout.offsets["keys"]
        keys = _map(path)[start : start + layout.rows * KEY.itemsize]
        return keys.view(KEY) if digest(keys) == layout.keys_hash else None

    @staticmethod
    def inspect(path: Path) -> Inspection:
        """Check the whole file. Our header and HDF5's own metadata lead to the same rows, so either can be lost."""
        problem, ours = _inspect_by_header(path)
        try:
            # Where our header shows no fault, the last row is enough to show that h5py agrees with it.
            theirs = _read_with_h5py(path, slice(None) if problem else slice(-1, None))
        except (OSError, KeyError, RuntimeError):
            if version_of(path) is None:  # a writer has replaced it meanwhile
                raise FileNotFoundError(path) from None
            return Inspection(problem or "h5py cannot read it", sound_rows=ours)
        if ours is not None and problem is None:
            if not theirs.is_sound().all():
                return Inspection("h5py reads other values from it", sound_rows=ours)
            return Inspection(problem=None, keys=ours.keys, sound_rows=ours)
        theirs = theirs[theirs.is_sound()]
        ours_has_more = ours is not None and len(ours.keys) >= len(theirs.keys)
        return Inspection(problem, sound_rows=ours if ours_has_more else theirs)


def _inspect_by_header(path: Path) -> tuple[str | None, Rows | None]:
    """What is wrong with a shard as our own header describes it, if anything, and its sound rows."""
    data = _map(path)
    try:
        layout = hdf5.parse_header(data[: hdf5.BLOCK].tobytes())
        rows_that_fit = (len(data) - layout.offsets["features"]) // layout.row_bytes
        rows = _view(data, layout, max(0, min(layout.rows, rows_that_fit)))
        is_sound = rows.is_sound()
    except ValueError as error:
        return str(error), None
    if len(data) != layout.file_bytes:
        return f"it has {len(data):,} bytes and should have {layout.file_bytes:,}", rows[is_sound]
    if not is_sound.all() or digest(rows.keys) != layout.keys_hash:
        return f"{(~is_sound).sum()} of its {layout.rows} rows fail their checksum", rows[is_sound]
    return None, rows


def _map(path: Path) -> np.ndarray:
    """The bytes of a file, memory-mapped where that is safe."""
    if not is_local(path.parent):  # on a network disk, touching the map of a deleted file would kill the process
        with stale_as_missing():
            return np.frombuffer(path.read_bytes(), np.uint8)
    # Unlike Python's mmap, Arrow's keeps no descriptor: thousands of shards fit under any `ulimit -n`.
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def _view(data: np.ndarray, layout: hdf5.Layout, count: int) -> Rows:
    """The first `count` rows in a shard's bytes, with no copy."""

    def dataset(name: str, row_bytes: int) -> np.ndarray:
        start = layout.offsets[name]
        return data[start : start + count * row_bytes]

    columns = {name: dataset(name, dtype.itemsize).view(dtype) for name, dtype in layout.columns.items()}
    features = dataset("features", layout.row_bytes).view(layout.dtype).reshape(count, *layout.shape)
    return Rows(features=features, **columns)


def _read_with_h5py(path: Path, rows: slice) -> Rows:
    """These rows as any HDF5 reader sees them. h5py's Dataset objects would take most of the time of `verify`."""
    import h5py

    def read(file: h5py.File, name: str) -> np.ndarray:
        dataset = h5py.h5d.open(file.id, name.encode())
        space = dataset.get_space()
        count, *row_shape = space.shape
        start, stop, _ = rows.indices(count)
        values = np.empty((stop - start, *row_shape), dataset.dtype)
        corner = (start, *[0] * len(row_shape))
        space.select_hyperslab(corner, values.shape)
        dataset.read(h5py.h5s.create_simple(values.shape), space, values)
        return values

    with h5py.File(path, "r", locking=False) as file:
        scales = read(file, "scales") if file.id.links.exists(b"scales") else None
        return Rows(read(file, "keys"), read(file, "checksums"), read(file, "features"), scales)
