"""Cutting a long job into pieces that fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], weight: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    """Runs of items, each ending as soon as their weights add up to `enough`."""
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += weight(item)
        if total >= enough:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
