"""From neighbours to clusters.

Joining every close pair would chain look-alikes, such as a site's screenshots, into one cluster. So each cluster grows
from a centre: it takes the centre's neighbours, and then only images that would otherwise split off or be left alone.
"""

import numpy as np
from tqdm import tqdm

from pipeline.duplicates.index import Index

NONE = -1
BATCH = 2048
ASKED = 20  # neighbours of every image
CROWDED = 10  # an image with this many may have more than were asked for, or than an approximate search saw
HIGHEST = 0.999  # rounding keeps even equal embeddings just under a cosine of 1


def clusters(index: Index, threshold: float) -> list[np.ndarray]:
    """The rows of each cluster of two or more, largest first. A cluster's first row is its centre."""
    growth = _Growth(index, min(threshold, HIGHEST))
    neighbours = np.full((len(index), ASKED), NONE, np.int32)
    for start in tqdm(range(0, len(index), BATCH), "Searching", unit=" batches", delay=2, disable=None):
        # Crowded images are placed at once, so that a placeholder's many copies need no search of their own.
        rows = start + np.flatnonzero(growth.centres[start : start + BATCH] == NONE)
        neighbours[rows] = index.neighbours(rows, growth.threshold, ASKED)
        for row in rows[(neighbours[rows] != NONE).sum(axis=1) >= CROWDED]:
            growth.place(row, neighbours[row])
    counts = (neighbours != NONE).sum(axis=1)
    for row in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:  # the best centres first
        growth.place(row, neighbours[row])
    return _groups(growth.centres)


class _Growth:
    """The clusters so far."""

    def __init__(self, index: Index, threshold: float) -> None:
        self.threshold = threshold
        self.centres = np.full(len(index), NONE)  # of each row's cluster
        self._index = index
        self._beside_centre = np.zeros(len(index), bool)

    def place(self, row: int, neighbours: np.ndarray) -> None:
        """Add a row to a neighbour's cluster, or make it the centre of a new one."""
        if self.centres[row] != NONE:
            return
        neighbours = neighbours[neighbours != NONE]
        inner = neighbours[self._beside_centre[neighbours]]
        if len(inner):
            self.centres[row] = self.centres[inner[0]]
        elif (self.centres[neighbours] != NONE).all():
            self.centres[row] = self.centres[neighbours[0]]
        else:
            if len(neighbours) >= CROWDED:
                neighbours = np.union1d(neighbours, self._all_neighbours(row))
            members = np.append(neighbours[self.centres[neighbours] == NONE], row)
            self.centres[members] = row
            self._beside_centre[members] = True

    def _all_neighbours(self, row: int) -> np.ndarray:
        most = ASKED
        while True:
            most *= 8
            found = self._index.neighbours(np.array([row]), self.threshold, most)
            if (found != NONE).sum() < most // 2:
                return found[found != NONE]


def _groups(centres: np.ndarray) -> list[np.ndarray]:
    rows = np.flatnonzero(centres != NONE)
    rows = rows[np.lexsort((rows != centres[rows], centres[rows]))]
    starts = np.flatnonzero(rows == centres[rows])
    return sorted(np.split(rows, starts)[1:], key=len, reverse=True)
