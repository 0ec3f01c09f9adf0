"""A Faiss index over whitened embeddings: exact for a few images, and approximate for many."""

from typing import Any

import faiss
import numpy as np
from tqdm import tqdm

from pipeline.duplicates.whitening import matrix, whiten
from stores import FeatureStore, manifest

MOST_EXACT = 20_000  # images
BATCH = 8192
TRAINING_ROWS = 40  # for each cell
CELLS_SEARCHED = 64


class Index:
    """Finds the images closest to one of its own. Images are numbered in the order of `keys`."""

    def __init__(self, store: FeatureStore, keys: np.ndarray) -> None:
        def vectors(rows: slice) -> np.ndarray:
            return whiten(store.select(manifest.EMBEDDING, keys[rows]).read())

        self._exact = len(keys) <= MOST_EXACT
        if self._exact:
            self._index: faiss.Index = faiss.IndexFlatIP(matrix().shape[1])
        else:
            cells = min(2 * int(len(keys) ** 0.5), len(keys) // TRAINING_ROWS)
            step = len(keys) // (cells * TRAINING_ROWS)
            # In parts, since the shards that are being read count as the process's memory.
            parts = [slice(start, start + BATCH, step) for start in range(0, len(keys), BATCH)]
            self._index = _approximate(np.concatenate([vectors(part) for part in parts]), cells, len(keys))
        for start in tqdm(range(0, len(keys), BATCH), "Indexing", unit=" batches", delay=2, disable=None):
            self._index.add(vectors(slice(start, start + BATCH)))

    def __len__(self) -> int:
        return self._index.ntotal

    def neighbours(self, rows: np.ndarray, threshold: float, most: int) -> np.ndarray:
        """(rows, most): the other images within the threshold of each row, closest first, with -1 in the gaps."""
        if not self._exact:
            cells = faiss.extract_index_ivf(self._index)
            cells.nprobe = max(CELLS_SEARCHED, most // 8)  # a large cluster spreads over many cells
        cosines, found = self._index.search(self._index.reconstruct_batch(rows), most)
        return np.where((cosines >= threshold) & (found != rows[:, None]), found, -1)


def _approximate(sample: np.ndarray, cells: int, size: int) -> faiss.Index:
    """Codes of 48 bytes propose neighbours from the nearest cells, and float16 copies give their true cosines."""
    index: Any = faiss.index_factory(sample.shape[1], f"IVF{cells},PQ96x4fs,Refine(SQfp16)", faiss.METRIC_INNER_PRODUCT)
    index.train(sample)
    # Room for every copy now: growing later would need twice the memory for a moment.
    copies: Any = faiss.downcast_index(index.refine_index)
    copies.codes.resize(size * copies.code_size)
    copies.codes.resize(0)
    return index
