"""Ways to hold rows out. Shares are of all rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from stores.errors import InputError
from stores.tables import Table
from stores.tables.schema import KINDS

Kind = Literal["time", "random", "post", "fold column"]
PARTS = ("train", "validation", "test")
MANNERS = {
    "time": "by time",
    "random": "at random",
    "post": "at random, keeping posts and reposts whole",
    "fold column": "by the fold column",
}


@dataclass
class Split:
    """The row numbers of a table's three parts. The validation and test parts may be empty."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    kind: Kind


def time_split(times: np.ndarray, validation_share: float, test_share: float, seed: int = 0) -> Split:
    """The oldest rows train and the newest test."""
    return _cut(_oldest_first(times, seed), validation_share, test_share, "time")


def time_folds(times: np.ndarray, folds: int, validation_share: float, seed: int) -> list[Split]:
    """Forward chaining: of `folds` + 1 equal periods, each but the first is tested after training on all before it."""
    if folds >= len(times):
        raise InputError(f"{len(times)} rows cannot make {folds} folds by time. Lower --folds.")
    periods = np.array_split(_oldest_first(times, seed), folds + 1)
    splits = []
    for fold in range(1, folds + 1):
        earlier = _cut(np.concatenate(periods[:fold]), validation_share, 0, "time")
        splits.append(replace(earlier, test=np.sort(periods[fold])))
    return splits


def random_split(count: int, validation_share: float, test_share: float, seed: int) -> Split:
    return _cut(np.random.default_rng(seed).permutation(count), validation_share, test_share, "random")


def fold_splits(count: int, folds: int, validation_share: float, seed: int) -> list[Split]:
    """Every row is tested once."""
    if folds > count:
        raise InputError(f"{count} rows cannot make {folds} folds. Lower --folds.")
    order = np.random.default_rng(seed).permutation(count)
    splits = []
    for part in np.array_split(np.arange(count), folds):
        # Rotated, so that each fold is also validated on different rows.
        rest = np.roll(order, -part[0])[len(part) :]
        inner = _cut(rest, validation_share * count / len(rest), 0, "random")
        splits.append(replace(inner, test=np.sort(order[part])))
    return splits


def split_record(table: Table, splits: Sequence[Split]) -> dict[str, Any]:
    """How the rows were held out, for metrics.json. With folds, the sizes are the last fold's."""
    split = splits[-1]
    parts = {name: getattr(split, name) for name in PARTS}
    record: dict[str, Any] = {"kind": split.kind, "folds": len(splits) if len(splits) > 1 else 0}
    record |= {name: len(rows) for name, rows in parts.items()}
    if "created_at" in KINDS[table.kind].columns:
        record["undated"] = len(table) - table.filled("created_at")
    if split.kind == "time":
        for name in ("validation", "test"):
            times = [time for time in table.take(parts[name])["created_at"] if time]
            if times:
                record[f"{name} from"] = min(times).strftime("%Y-%m-%dT%H:%M:%SZ")
    return record


def describe_split(record: dict[str, Any]) -> str:
    """The record as one or two sentences."""
    sizes = ", ".join(_describe_part(record, name) for name in PARTS)
    folds = f", into {record['folds']} folds; in the last" if record["folds"] else ""
    text = f"Split {MANNERS[record['kind']]}{folds}: {sizes}."
    if record["folds"] and record["kind"] == "time":
        text += " Each fold is trained on the rows before it."
    if undated := record.get("undated"):
        if undated == sum(record[name] for name in PARTS):
            return f"{text} No row has a created_at."
        placed = " and count as the oldest" if record["kind"] == "time" else ""
        return f"{text} {undated:,} rows have no created_at{placed}."
    return text


def _describe_part(record: dict[str, Any], name: str) -> str:
    size = f"{record[name]:,} {name}"
    start = record.get(f"{name} from")
    return f"{size} from {start}" if start else size


def _oldest_first(times: np.ndarray, seed: int) -> np.ndarray:
    """Rows with the same time are shuffled, because a file is often sorted by label."""
    return np.lexsort((np.random.default_rng(seed).permutation(len(times)), times))


def _cut(order: np.ndarray, validation_share: float, test_share: float, kind: Kind) -> Split:
    """The first rows of `order` train, the next validate, and the last test."""
    validation = _part_size(validation_share, len(order))
    test = _part_size(test_share, len(order))
    train = len(order) - validation - test
    if train < 1:
        raise InputError(f"{len(order)} rows are too few to hold out validation and test parts. Add more rows.")
    train_rows, validation_rows, test_rows = map(np.sort, np.split(order, [train, train + validation]))
    return Split(train_rows, validation_rows, test_rows, kind)


def _part_size(share: float, rows: int) -> int:
    return max(1, round(share * rows)) if share else 0
