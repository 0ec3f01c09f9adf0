"""Stratified splits of the labelled pairs. A post and its reposts, which are one group, stay in the same split."""

from dataclasses import dataclass, replace

import numpy as np

from models.config import Config
from models.possession import reposts
from models.possession.labels import ONLY_IF_POSSESSED, TASKS, UNLABELLED, Labels
from models.possession.pairs import labelled_pairs
from models.training.splits import PARTS, Kind, Split, time_split
from stores.errors import InputError
from stores.tables import Table

_NEW_FOLDS_REMEDY = "or draw new folds with --set split=random."


@dataclass(frozen=True)
class _Groups:
    """Divides pairs by their groups. Each group has a position from 0 to 1, and any range of those is stratified."""

    rows: np.ndarray  # of each pair, in the whole table
    group_of_pair: np.ndarray
    positions: np.ndarray  # of each group

    def split(self, is_used: np.ndarray, validation_share: float, test_share: float, kind: Kind) -> Split:
        """Split the pairs that `is_used` marks. The shares are of their groups."""
        groups = np.unique(self.group_of_pair[is_used])
        group_split = time_split(self.positions[groups], validation_share, test_share)  # which cuts in their order
        parts = {}
        for name in PARTS:
            groups_in_part = groups[getattr(group_split, name)]
            parts[name] = self.rows[is_used & np.isin(self.group_of_pair, groups_in_part)]
        return Split(**parts, kind=kind)

    def folds(self, count: int) -> np.ndarray:
        """A fold for each pair. The folds have equal numbers of groups."""
        ranks = self.positions.argsort().argsort()
        fold_of_group = ranks * count // len(ranks)
        return fold_of_group[self.group_of_pair]


def split_by_post(table: Table, config: Config, validate_folds: bool) -> list[Split]:
    """One split, or one for each fold. `validate_folds` holds a validation part out of each fold's training part."""
    pairs, labels, rows = labelled_pairs(table)
    _require_possessions(labels, table)
    group_of_pair = reposts.groups(pairs.table)
    groups = _Groups(rows, group_of_pair, _stratified_positions(labels, group_of_pair, config.split_seed))

    kind: Kind = "post"
    if config.folds and config.split != "random" and pairs.table.filled("fold"):
        kind = "fold column"
        fold_of_pair = _folds_from_column(pairs.table, config.folds)
    else:
        _require_enough_groups(len(groups.positions), config.folds)
        if not config.folds:
            return [groups.split(np.ones(len(pairs), bool), config.validation_share, config.test_share, kind)]
        fold_of_pair = groups.folds(config.folds)

    validation_share = config.validation_share / (1 - config.test_share) if validate_folds else 0
    splits = []
    for fold in range(config.folds):
        other_folds = groups.split(fold_of_pair != fold, validation_share, test_share=0, kind=kind)
        splits.append(replace(other_folds, test=rows[fold_of_pair == fold]))
    return splits


def _require_possessions(labels: Labels, table: Table) -> None:
    labelled = [task for task in ONLY_IF_POSSESSED if (labels[task] != UNLABELLED).any()]
    if labelled and TASKS["existence"].index("yes") not in labels["existence"]:
        raise InputError(
            f"{table.places.name} has labels for {', '.join(labelled)}, but existence is never yes, and they are "
            "predicted only where it is. Fill in existence: yes for these pairs, and never or unk for others."
        )


def _require_enough_groups(count: int, folds: int) -> None:
    if count < max(len(PARTS), folds):
        raise InputError(
            f"{count} labelled posts are too few to hold some out, counting those that share a text or "
            "picture as one. Label more, lower --folds, or give your own folds in a fold column."
        )


def _stratified_positions(labels: Labels, group_of_pair: np.ndarray, seed: int) -> np.ndarray:
    """Shuffle the groups of each stratum, and spread them evenly from 0 to 1.

    A group's stratum is the existence and type of its first pair.
    """
    _, first_pairs = np.unique(group_of_pair, return_index=True)
    strata = np.stack([labels["existence"][first_pairs], labels["type"][first_pairs]], axis=1)
    rng = np.random.default_rng(seed)
    positions = np.empty(len(strata))
    for stratum in np.unique(strata, axis=0):
        members = np.flatnonzero((strata == stratum).all(axis=1))
        positions[members] = (rng.permutation(len(members)) + 0.5) / len(members)
    return positions


def _folds_from_column(table: Table, count: int) -> np.ndarray:
    """Each row's fold number. The column may separate reposts, which the results then note."""
    if None in table["fold"]:
        row = table["fold"].index(None)
        raise InputError(f"{table.places[row]} has labels but no fold. Fill it in, {_NEW_FOLDS_REMEDY}")
    names, folds = np.unique(table["fold"], return_inverse=True)
    if len(names) != count:
        remedy = f"Use --folds {len(names)}" if len(names) > 1 else "Correct the column"
        raise InputError(
            f"--folds is {count}, but the fold column of {table.places.name} names {len(names)}. "
            f"{remedy}, {_NEW_FOLDS_REMEDY}"
        )
    first_row_of_post = reposts.first_occurrences(np.array(table.ids, object))
    stray_rows = np.flatnonzero(folds != folds[first_row_of_post])
    if len(stray_rows):
        row = stray_rows[0]
        raise InputError(
            f"{table.places[row]} is in another fold than the same post at {table.places[first_row_of_post[row]]}, "
            f"so the post would be tested on after being trained on. Give both one fold, {_NEW_FOLDS_REMEDY}"
        )
    return folds
