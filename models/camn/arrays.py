"""Look-ups in NumPy and SciPy arrays that take many keys at once."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

NO_POST = -1  # pads an array of post numbers


def entries(matrix: sparse.csr_matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The matrix's entry at each (row, column)."""
    if not len(rows):
        return np.zeros(0)
    return np.asarray(matrix[rows, columns]).ravel()


def row_sums(matrix: sparse.csr_matrix) -> np.ndarray:
    return np.asarray(matrix.sum(axis=1)).ravel()


def starts_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Where each of some consecutive lists starts, followed by where the last one ends."""
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def find(values: np.ndarray, order: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An index into `values` for each wanted value, and whether the value is there. `order` sorts `values`."""
    places = np.searchsorted(values, wanted, sorter=order) % len(values)
    indices = order[places]
    return indices, values[indices] == wanted


class Groups:
    """Values grouped by integer key. Each key's values keep the order in which they were given."""

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        order = np.argsort(keys, kind="stable")
        self.keys = keys[order]
        self.values = values[order]

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        keys, starts = np.unique(self.keys, return_index=True)
        return zip(keys.tolist(), np.split(self.values, starts[1:]), strict=False)

    def sizes(self, keys: np.ndarray) -> np.ndarray:
        starts, ends = self._bounds(keys)
        return ends - starts

    def last(self, keys: np.ndarray, count: int) -> np.ndarray:
        """(keys, count): each key's last values, padded in front with NO_POST."""
        starts, ends = self._bounds(keys)
        places = ends[:, None] + np.arange(-count, 0)
        is_inside = places >= starts[:, None]
        found = np.full(places.shape, NO_POST)
        found[is_inside] = self.values[places[is_inside]]
        return found

    def _bounds(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.searchsorted(self.keys, keys), np.searchsorted(self.keys, keys, side="right")
