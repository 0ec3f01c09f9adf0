"""Groups the items of a long job into batches that fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], weight: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    """Yield lists of consecutive items. A list ends as soon as its weights add up to `enough`."""
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += weight(item)
        if total >= enough:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch
