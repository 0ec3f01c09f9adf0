"""Whitens SigLIP embeddings: multiplies them by a fixed matrix, after which their cosines tell copies from others.

SigLIP puts two pizzas closer than it puts a photo and its blurred copy. The matrix therefore shrinks the directions
in which copies differ, and those that whole subjects share. `python -m benchmarks.duplicate_quality fit` makes it.
"""

from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

FILE = Path(__file__).with_name("whitening.safetensors")
THRESHOLD = 0.8  # the least cosine between a picture and its copy
SHORTEST_LENGTH = 0.25  # a lower bound on an embedding's length after the matrix: 1 is usual, and 0.5 the least seen


@cache
def matrix() -> np.ndarray:
    return safetensors.numpy.load_file(FILE)["matrix"].astype(np.float32)


def width() -> int:
    """The length of an embedding, before and after it is whitened."""
    return len(matrix())


def whiten(embeddings: np.ndarray) -> np.ndarray:
    """Unit-length float32 rows, whose products are the cosines that the threshold applies to."""
    return unit(embeddings.astype(np.float32, copy=False) @ matrix())


def unit(vectors: np.ndarray) -> np.ndarray:
    """Each row scaled to a length of 1."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
