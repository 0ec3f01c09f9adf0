"""Shards of feature arrays: written once, checksummed by row, read through memory maps."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from stores import hdf5
from stores.errors import damaged
from stores.files import atomic_path, gone_as_missing, is_local, version_of
from stores.keys import KEY, Hashes, as_keys, digest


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

    def sound(self) -> np.ndarray:
        return self.computed_checksums() == self.checksums

    def computed_checksums(self) -> np.ndarray:
        """`checksum` for all rows, with no Python for each."""
        labels = self.keys.tolist()
        if self.scales is not None:
            labels = map(bytes.__add__, labels, self.scales.view("V4").tolist())
        seeds = map(xxhash.xxh3_64_intdigest, labels)
        return np.fromiter(map(xxhash.xxh3_64_intdigest, self.features, seeds), np.uint64, len(self.keys))

    def save(self, folder: Path) -> Path:
        columns = {"keys": self.keys, "checksums": self.checksums}
        if self.scales is not None:
            columns["scales"] = self.scales
        path = folder / f"{digest(self.keys)}.h5"
        with atomic_path(path) as temporary:
            hdf5.write(temporary, self.features, columns)
        return path


def write_shard(folder: Path, hashes: Hashes, features: np.ndarray, scales: np.ndarray | None = None) -> Path:
    if features.dtype != (np.float16 if scales is None else np.uint8) or len(features) != len(hashes):
        raise ValueError("a shard takes one float16 row, or one uint8 row and its scale, per hash")
    scales = None if scales is None else scales.astype(np.float32)
    rows = Rows(as_keys(hashes), np.empty(len(features), np.uint64), np.ascontiguousarray(features), scales)
    bad = np.zeros(len(features), bool) if scales is None else ~np.isfinite(scales)
    for row in range(len(features)):  # both looks at a row while it is in the CPU's cache
        rows.checksums[row] = rows.checksum(row)
        if scales is None:
            bad[row] = not _is_finite(rows.features[row])
    if bad.any():
        raise NonFinite(bad)
    return rows.save(folder)


def _is_finite(halves: np.ndarray) -> bool:
    """float16 arithmetic is slow in numpy. Infinities and NaNs are the largest bit patterns of each sign."""
    largest = halves.view(np.uint16).max()
    return largest < 0x7C00 or (largest < 0xFC00 and halves.view(np.int16).max() < 0x7C00)


class ArrayShard:
    """One HDF5 file. Opening it reads its header alone, and no file descriptor stays open."""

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
        with gone_as_missing():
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
        self._fill(descriptor, values, self.layout.offsets[name] + start * values.itemsize)
        return values

    def _fill(self, descriptor: int, array: np.ndarray, offset: int) -> None:
        if os.preadv(descriptor, [array.view(np.uint8).data], offset) != array.nbytes:
            raise damaged(self.path, "it is shorter than its header says")

    def map(self) -> Rows:
        """All the rows, unchecked."""
        data = _map(self.path)
        self._check_size(len(data))
        return _view(data, self.layout, self.layout.rows)

    def take(self, index: np.ndarray) -> Rows:
        """A checked copy of these rows, by plain reads."""
        layout = self.layout
        features = np.empty((len(index), *layout.shape), layout.dtype)
        start, stop = int(index.min()), int(index.max()) + 1
        with self._opened() as descriptor:
            names = [name for name in hdf5.COLUMNS if name in layout.offsets]
            columns = {name: self._column(descriptor, name, start, stop)[index - start] for name in names}
            gaps = np.flatnonzero(index[1:] != index[:-1] + 1) + 1
            for first, end in pairwise([0, *gaps.tolist(), len(index)]):  # neighbours come in one read
                offset = layout.offsets["features"] + int(index[first]) * layout.row_bytes
                self._fill(descriptor, features[first:end], offset)
        rows = Rows(features=features, **columns)
        if not rows.sound().all():
            raise damaged(self.path, "a row fails its checksum")
        return rows

    @staticmethod
    def merge(folder: Path, parts: Sequence[Rows]) -> Path:
        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(part, field) for part in parts])

        scales = None if parts[0].scales is None else joined("scales")
        return Rows(joined("keys"), joined("checksums"), joined("features"), scales).save(folder)

    @staticmethod
    def keys_of(path: Path) -> np.ndarray | None:
        """All the keys of a file that may be damaged, or None if they cannot be trusted."""
        with path.open("rb") as file:
            try:
                layout = hdf5.parse_header(file.read(hdf5.BLOCK))
            except ValueError:
                return None
        keys = _map(path)[layout.offsets["keys"] :][: layout.rows * KEY.itemsize]
        return keys.view(KEY) if digest(keys) == layout.keys_hash else None

    @classmethod
    def inspect(cls, path: Path) -> tuple[str | None, Rows | None]:
        """What is wrong with a file, if anything, and then its rows that are still sound."""
        # Our header and HDF5's own metadata lead to the same rows, so either one can be lost.
        mapped, problem = None, None
        data = _map(path)
        try:
            layout = hdf5.parse_header(data[: hdf5.BLOCK].tobytes())
            whole = max(0, min(layout.rows, (len(data) - layout.offsets["features"]) // layout.row_bytes))
            mapped = _view(data, layout, whole)
            sound = mapped.sound()
            if len(data) != layout.file_bytes:
                problem = f"it has {len(data):,} bytes and should have {layout.file_bytes:,}"
            elif not sound.all() or digest(mapped.keys) != layout.keys_hash:
                problem = f"{(~sound).sum()} of its {layout.rows} rows fail their checksum"
            mapped = mapped[sound] if problem else mapped
        except ValueError as error:
            problem = str(error)
        try:
            plain = _read_with_h5py(path, slice(None) if problem else slice(-1, None))
        except (OSError, KeyError, RuntimeError):
            if version_of(path) is None:  # a writer has replaced it meanwhile
                raise FileNotFoundError(path) from None
            return problem or "h5py cannot read it", mapped
        if problem is None:
            return (None, None) if plain.sound().all() else ("h5py reads other values from it", mapped)
        plain = plain[plain.sound()]
        return problem, mapped if mapped is not None and len(mapped.keys) >= len(plain.keys) else plain


def _map(path: Path) -> np.ndarray:
    if not is_local(path.parent):  # there, touching the map of a deleted file would kill the process
        with gone_as_missing():
            return np.frombuffer(path.read_bytes(), np.uint8)
    # Unlike Python's mmap, Arrow's keeps no descriptor: thousands of shards fit under any `ulimit -n`.
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def _view(data: np.ndarray, layout: hdf5.Layout, rows: int) -> Rows:
    def part(name: str, dtype: np.dtype, row_bytes: int) -> np.ndarray:
        return data[layout.offsets[name] :][: rows * row_bytes].view(dtype)

    columns = {name: part(name, kind, kind.itemsize) for name, kind in hdf5.COLUMNS.items() if name in layout.offsets}
    features = part("features", np.dtype(layout.dtype), layout.row_bytes).reshape(rows, *layout.shape)
    return Rows(features=features, **columns)


def _read_with_h5py(path: Path, rows: slice) -> Rows:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        scales = file["scales"][rows] if "scales" in file else None
        return Rows(file["keys"][rows], file["checksums"][rows], file["features"][rows], scales)
