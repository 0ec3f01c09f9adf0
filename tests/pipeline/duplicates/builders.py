"""Stores whose embeddings have chosen cosines once they are whitened."""

from functools import cache

import numpy as np

from pipeline.duplicates import whitening
from pipeline.duplicates.whitening import unit
from tests.builders import build_store


def directions(count, seed=0):
    return unit(np.random.default_rng(seed).standard_normal((count, 768), np.float32))


def turned(vectors, cosine, seed=1):
    """Each vector, turned a random way until it is at about this cosine."""
    return cosine * vectors + (1 - cosine**2) ** 0.5 * directions(len(vectors), seed)


@cache
def _inverse():
    return np.linalg.pinv(whitening.matrix(), rcond=1e-3)


def store_of(root, groups, **options):
    """`groups` maps a folder's name to whitened vectors, which become FOLDER/0.jpg and so on."""
    paths = [f"{name}/{number}.jpg" for name, vectors in groups.items() for number in range(len(vectors))]
    return build_store(root, paths, {"siglip": unit(np.vstack(list(groups.values())) @ _inverse())}, **options)
