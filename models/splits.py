"""Ways to hold rows out. Shares are of all rows."""

from dataclasses import dataclass

import numpy as np

from stores.errors import InputError


@dataclass
class Split:
    """Row numbers. The validation and test parts may be empty."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def time_split(times: np.ndarray, validation_share: float, test_share: float, seed: int = 0) -> Split:
    """The oldest rows train and the newest test. Ties fall at random, as a file is often sorted by label."""
    ties = np.random.default_rng(seed).permutation(len(times))
    return _cut(np.lexsort((ties, times)), validation_share, test_share)


def random_split(count: int, validation_share: float, test_share: float, seed: int) -> Split:
    return _cut(np.random.default_rng(seed).permutation(count), validation_share, test_share)


def fold_splits(count: int, folds: int, validation_share: float, seed: int) -> list[Split]:
    """Every row is tested once."""
    if folds > count:
        raise InputError(f"{count} rows cannot make {folds} folds. Lower --folds.")
    order = np.random.default_rng(seed).permutation(count)
    splits = []
    for part in np.array_split(np.arange(count), folds):
        # Rotated, so that each fold is also validated on different rows.
        rest = np.roll(order, -part[0])[len(part) :]
        inner = _cut(rest, validation_share * count / len(rest), 0)
        splits.append(Split(inner.train, inner.validation, np.sort(order[part])))
    return splits


def _cut(order: np.ndarray, validation_share: float, test_share: float) -> Split:
    validation, test = (max(1, round(share * len(order))) if share else 0 for share in (validation_share, test_share))
    train = len(order) - validation - test
    if train < 1:
        raise InputError(f"{len(order)} rows are too few to hold out validation and test parts. Add more rows.")
    return Split(*map(np.sort, np.split(order, [train, train + validation])))
