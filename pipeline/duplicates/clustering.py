"""Groups images into clusters, given each image's neighbours: the images within the threshold of it.

Joining every close pair would chain look-alikes, such as a site's screenshots, into one cluster. So each cluster grows
from a centre: it takes the centre's neighbours, and then only images that would otherwise split off or be left alone.
"""

import numpy as np
from tqdm import tqdm

from pipeline.duplicates.index import NO_ROW, Index

BATCH = 2048
NEIGHBOURS_ASKED = 20  # for every image
MANY_NEIGHBOURS = 10  # an image with this many may have more than were asked for, or than an approximate search saw
SEARCH_GROWTH = 8  # each further search for such an image asks for this many times more
HIGHEST_THRESHOLD = 0.999  # rounding keeps even equal embeddings just under a cosine of 1


def clusters(index: Index, threshold: float) -> list[np.ndarray]:
    """The rows of each cluster of two or more images, largest cluster first. A cluster's first row is its centre."""
    threshold = min(threshold, HIGHEST_THRESHOLD)
    builder = _ClusterBuilder(index, threshold)
    neighbours = np.full((len(index), NEIGHBOURS_ASKED), NO_ROW, np.int32)
    for start in tqdm(range(0, len(index), BATCH), "Searching", unit=" batches", delay=2, disable=None):
        is_unassigned = builder.centres[start : start + BATCH] == NO_ROW
        rows = start + np.flatnonzero(is_unassigned)
        neighbours[rows] = index.neighbours(rows, threshold, NEIGHBOURS_ASKED)
        # Images with many neighbours are assigned at once, so that a placeholder's copies need no search of their own.
        for row in rows[_count(neighbours[rows]) >= MANY_NEIGHBOURS]:
            builder.assign(row, neighbours[row])

    counts = _count(neighbours)
    most_neighbours_first = np.argsort(-counts, kind="stable")  # those make the best centres
    for row in most_neighbours_first[: np.count_nonzero(counts)]:
        builder.assign(row, neighbours[row])
    return builder.clusters()


def _count(neighbours: np.ndarray) -> np.ndarray:
    return (neighbours != NO_ROW).sum(axis=1)


class _ClusterBuilder:
    """Holds the clusters so far, and assigns one image at a time to them."""

    def __init__(self, index: Index, threshold: float) -> None:
        self._index = index
        self._threshold = threshold
        self.centres = np.full(len(index), NO_ROW)  # for each row, the centre of its cluster
        self._is_near_centre = np.zeros(len(index), bool)  # true for a centre and for the neighbours that it took

    def assign(self, row: int, neighbours: np.ndarray) -> None:
        """Add a row to a neighbour's cluster, or make it the centre of a new one. Neighbours come closest first."""
        if self.centres[row] != NO_ROW:
            return
        neighbours = neighbours[neighbours != NO_ROW]
        near_a_centre = neighbours[self._is_near_centre[neighbours]]
        if len(near_a_centre):
            self.centres[row] = self.centres[near_a_centre[0]]
        elif (self.centres[neighbours] != NO_ROW).all():  # a new cluster would hold this row alone
            self.centres[row] = self.centres[neighbours[0]]
        else:
            self._start_cluster(row, neighbours)

    def clusters(self) -> list[np.ndarray]:
        rows = np.flatnonzero(self.centres != NO_ROW)
        centres = self.centres[rows]
        is_centre = rows == centres
        order = np.lexsort((~is_centre, centres))  # by cluster, and within each its centre first
        starts = np.flatnonzero(is_centre[order])
        _, *found = np.split(rows[order], starts)  # nothing comes before the first centre
        return sorted(found, key=len, reverse=True)

    def _start_cluster(self, centre: int, neighbours: np.ndarray) -> None:
        if len(neighbours) >= MANY_NEIGHBOURS:
            neighbours = np.union1d(neighbours, self._all_neighbours(centre))
        unassigned = neighbours[self.centres[neighbours] == NO_ROW]
        members = np.append(unassigned, centre)
        self.centres[members] = centre
        self._is_near_centre[members] = True

    def _all_neighbours(self, row: int) -> np.ndarray:
        """Ask for more and more, until under half of those asked for are within the threshold."""
        asked = NEIGHBOURS_ASKED
        while True:
            asked *= SEARCH_GROWTH
            found = self._index.neighbours(np.array([row]), self._threshold, asked)
            neighbours = found[found != NO_ROW]
            if len(neighbours) < asked // 2:
                return neighbours
