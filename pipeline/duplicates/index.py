"""A Faiss index over whitened embeddings: exact for a few images, and approximate for many."""

from typing import Any

import faiss
import numpy as np
from tqdm import tqdm

from pipeline.duplicates.whitening import whiten, width
from stores import FeatureStore, manifest

NO_ROW = -1
MOST_EXACT = 20_000  # images
BATCH = 8192
# An approximate index divides the images among cells, and searches only the cells nearest to the query.
TRAINING_ROWS_PER_CELL = 40
FEWEST_CELLS_SEARCHED = 64
NEIGHBOURS_PER_CELL_SEARCHED = 8  # a large cluster spreads over many cells


class Index:
    """Finds the images that are closest to one of its own. An image's row is its position in `keys`."""

    def __init__(self, store: FeatureStore, keys: np.ndarray) -> None:
        self._is_exact = len(keys) <= MOST_EXACT
        self._index = faiss.IndexFlatIP(width()) if self._is_exact else _approximate_index(store, keys)
        for start in tqdm(range(0, len(keys), BATCH), "Indexing", unit=" batches", delay=2, disable=None):
            self._index.add(_whitened(store, keys[start : start + BATCH]))

    def __len__(self) -> int:
        return self._index.ntotal

    def neighbours(self, rows: np.ndarray, threshold: float, most: int) -> np.ndarray:
        """(rows, most): the other rows within the threshold of each row, closest first, with NO_ROW in the gaps."""
        if not self._is_exact:
            cells_searched = max(FEWEST_CELLS_SEARCHED, most // NEIGHBOURS_PER_CELL_SEARCHED)
            faiss.extract_index_ivf(self._index).nprobe = cells_searched
        cosines, found = self._index.search(self._index.reconstruct_batch(rows), most)
        is_neighbour = (cosines >= threshold) & (found != rows[:, None])
        return np.where(is_neighbour, found, NO_ROW)


def _whitened(store: FeatureStore, keys: np.ndarray) -> np.ndarray:
    return whiten(store.select(manifest.EMBEDDING, keys).read())


def _approximate_index(store: FeatureStore, keys: np.ndarray) -> Any:
    """An empty, trained index. Codes of 48 bytes propose neighbours, and float16 copies give their true cosines."""
    cells = min(2 * int(len(keys) ** 0.5), len(keys) // TRAINING_ROWS_PER_CELL)
    step = len(keys) // (cells * TRAINING_ROWS_PER_CELL)
    # The sample is read in parts, since the shards that are being read count as the process's memory.
    parts = [keys[start : start + BATCH : step] for start in range(0, len(keys), BATCH)]
    sample = np.concatenate([_whitened(store, part) for part in parts])
    index: Any = faiss.index_factory(width(), f"IVF{cells},PQ96x4fs,Refine(SQfp16)", faiss.METRIC_INNER_PRODUCT)
    index.train(sample)
    # Reserve room for every copy now: growing later would need twice the memory for a moment.
    copies: Any = faiss.downcast_index(index.refine_index)
    copies.codes.resize(len(keys) * copies.code_size)
    copies.codes.resize(0)
    return index
