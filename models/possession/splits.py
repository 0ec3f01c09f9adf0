"""Stratified splits of the labelled pairs that keep each post whole, along with its reposts."""

from dataclasses import replace

import numpy as np

from models.config import Config
from models.possession import reposts
from models.possession.labels import ONLY_IF_POSSESSED, TASKS, UNLABELLED, Labels
from models.possession.pairs import labelled_pairs
from models.training.splits import PARTS, Kind, Split, time_split
from stores.errors import InputError
from stores.tables import Table


def split_by_post(table: Table, config: Config, validate_folds: bool) -> list[Split]:
    """One split, or one for each fold. `validate_folds` holds a validation part out of each."""
    pairs, labels, rows = labelled_pairs(table)
    _require_possessions(labels, table)
    groups = reposts.groups(pairs.table)
    first_rows = np.unique(groups, return_index=True)[1]
    strata = np.stack([labels["existence"], labels["type"]], 1)[first_rows]
    places = _stratified_places(strata, np.random.default_rng(config.split_seed))

    def divided(among: np.ndarray, validation_share: float, test_share: float) -> Split:
        members = np.unique(groups[among])
        split = time_split(places[members], validation_share, test_share)
        parts = {name: rows[among & np.isin(groups, members[getattr(split, name)])] for name in PARTS}
        return Split(**parts, kind=kind)

    folds = _given_folds(pairs.table, config.folds) if config.folds and config.split != "random" else None
    kind: Kind = "post" if folds is None else "fold column"
    if folds is None and len(places) < max(3, config.folds):
        raise InputError(
            f"{len(places)} labelled posts are too few to hold some out, counting those that share a text or "
            "picture as one. Label more, lower --folds, or give your own folds in a fold column."
        )
    if not config.folds:
        return [divided(np.ones(len(rows), bool), config.validation_share, config.test_share)]

    if folds is None:
        folds = (places.argsort().argsort() * config.folds // len(places))[groups]
    share = config.validation_share / (1 - config.test_share) if validate_folds else 0
    return [replace(divided(folds != fold, share, 0), test=rows[folds == fold]) for fold in range(config.folds)]


def _require_possessions(labels: Labels, table: Table) -> None:
    labelled = [task for task in ONLY_IF_POSSESSED if (labels[task] != UNLABELLED).any()]
    if labelled and TASKS["existence"].index("yes") not in labels["existence"]:
        raise InputError(
            f"{table.places.name} has labels for {', '.join(labelled)}, but existence is never yes, and they are "
            "predicted only where it is. Fill in existence: yes for these pairs, and never or unk for others."
        )


def _stratified_places(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each stratum shuffled and spread evenly over 0 to 1, so that any interval is stratified."""
    places = np.empty(len(strata))
    for stratum in np.unique(strata, axis=0):
        members = np.flatnonzero((strata == stratum).all(1))
        places[members] = (rng.permutation(len(members)) + 0.5) / len(members)
    return places


def _given_folds(table: Table, count: int) -> np.ndarray | None:
    """Each row's fold, if the table has a `fold` column. It may part reposts, which the results then note."""
    if not table.filled("fold"):
        return None
    otherwise = "or draw new folds with --set split=random."
    if table.filled("fold") < len(table):
        raise InputError(f"{table.places[table['fold'].index(None)]} has labels but no fold. Fill it in, {otherwise}")
    names, folds = np.unique(table["fold"], return_inverse=True)
    if len(names) != count:
        remedy = f"Use --folds {len(names)}" if len(names) > 1 else "Correct the column"
        raise InputError(
            f"--folds is {count}, but the fold column of {table.places.name} names {len(names)}. {remedy}, {otherwise}"
        )
    first = reposts.first_alike(np.array(table.ids, object))
    for row in np.flatnonzero(folds != folds[first])[:1]:
        raise InputError(
            f"{table.places[row]} is in another fold than the same post at {table.places[first[row]]}, "
            f"so the post would be tested on after being trained on. Give both one fold, {otherwise}"
        )
    return folds
