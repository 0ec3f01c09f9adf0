"""Stratified splits of the labelled pairs that keep each post whole."""

import numpy as np

from models.config import Config
from models.possession.pairs import labelled_pairs, labelled_rows, read_labels
from models.splits import Split, time_split
from stores.errors import InputError
from stores.tables import Table


def split_by_post(table: Table, config: Config, validate_folds: bool) -> list[Split]:
    """One split, or one for each fold. `validate_folds` holds a validation part out of each."""
    pairs, labels = labelled_pairs(table)
    rows = labelled_rows(read_labels(table))
    posts = _post_numbers(pairs.table)
    first_rows = np.unique(posts, return_index=True)[1]
    strata = np.stack([labels["existence"], labels["type"]], 1)[first_rows]
    places = _stratified_places(strata, np.random.default_rng(config.split_seed))

    def rows_of(*parts: np.ndarray) -> Split:
        return Split(*(rows[np.isin(posts, part)] for part in parts))

    if len(places) < max(3, config.folds):
        raise InputError(f"{len(places)} labelled posts are too few to hold some out. Label more, or lower --folds.")
    if not config.folds:
        split = time_split(places, config.validation_share, config.test_share)
        return [rows_of(split.train, split.validation, split.test)]

    folds = _given_folds(pairs.table, first_rows, posts, config.folds)
    if folds is None:
        folds = places.argsort().argsort() * config.folds // len(places)
    splits = []
    for fold in range(config.folds):
        rest = np.flatnonzero(folds != fold)
        share = config.validation_share / (1 - config.test_share) if validate_folds else 0
        inner = time_split(places[rest], share, 0)
        splits.append(rows_of(rest[inner.train], rest[inner.validation], np.flatnonzero(folds == fold)))
    return splits


def _post_numbers(table: Table) -> np.ndarray:
    """A number for each row's post. A repost, with the same text and picture, is the same post."""
    numbers: dict[object, int] = {}
    by_id: dict[str, int] = {}
    for post_id, text, picture in zip(table.ids, table["text"], table.image_hashes, strict=True):
        if post_id not in by_id:
            by_id[post_id] = numbers.setdefault((text, picture) if picture else post_id, len(numbers))
    return np.array([by_id[post_id] for post_id in table.ids])


def _stratified_places(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each stratum shuffled and spread evenly over 0 to 1, so that any interval is stratified."""
    places = np.empty(len(strata))
    for stratum in np.unique(strata, axis=0):
        members = np.flatnonzero((strata == stratum).all(1))
        places[members] = (rng.permutation(len(members)) + 0.5) / len(members)
    return places


def _given_folds(table: Table, first_rows: np.ndarray, posts: np.ndarray, count: int) -> np.ndarray | None:
    """Each post's fold, if the table's `fold` column names exactly `count` of them."""
    if table.filled("fold") < len(table):
        return None
    names, folds = np.unique(table["fold"], return_inverse=True)
    if len(names) != count:
        return None
    for row in np.flatnonzero(folds != folds[first_rows][posts])[:1]:
        raise InputError(
            f"{table.places[row]} is in another fold than the same post at {table.places[first_rows[posts[row]]]}, "
            "so the post would be tested on after being trained on. Give both one fold, or delete the fold column."
        )
    return folds[first_rows]
