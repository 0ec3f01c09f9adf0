"""Finds the known words in users' names, such as "farm" in "farmbureau"."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from models.camn.default.constants import Constants


def name_shares(users: Sequence[str], word_numbers: Mapping[str, int], constants: Constants) -> sparse.csr_matrix:
    """(users + 1, words): the share of the user's name that the word makes up."""
    shares = sparse.lil_matrix((len(users) + 1, len(word_numbers)), dtype=np.float32)
    for user, whole_name in enumerate(users):
        name = whole_name[: constants.longest_name]
        for word in _substrings(name, constants.shortest_name) & word_numbers.keys():
            shares[user, word_numbers[word]] = len(word) / len(name)
    return shares.tocsr()


def _substrings(name: str, shortest: int) -> set[str]:
    return {name[start:end] for start in range(len(name)) for end in range(start + shortest, len(name) + 1)}
