"""How typical an author's posts to a user are of all that the author writes.

A user who was mentioned on the author's usual subjects is likelier to be mentioned again than one from a passing topic.
"""

import numpy as np
import torch
from scipy import sparse

from models.camn.default.vectors import DenseChannel, normalise
from models.camn.history import View


def typicality(view: View, embeddings: DenseChannel, post_weights: np.ndarray) -> np.ndarray:
    """For each post, its cosine with the weighted mean of its author's visible posts. It is 0 for a hidden post."""
    visible = np.flatnonzero(view.visible)
    embedded, values = embeddings[visible].present()
    posts = visible[embedded]
    vectors = torch.from_numpy(values).float().numpy()
    authors, author_of_post = np.unique(view.history.authors[posts], return_inverse=True)

    places = author_of_post, np.arange(len(posts))
    weights = sparse.csr_matrix((post_weights[posts], places), (len(authors), len(posts)), np.float32)
    means = normalise(weights @ vectors)
    cosines = np.zeros(len(view.history))
    cosines[posts] = np.einsum("ij,ij->i", vectors, means[author_of_post])
    return cosines
