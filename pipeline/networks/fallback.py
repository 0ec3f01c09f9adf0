"""Tries several ways to load a part, and keeps the first that passes the start-up check."""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from pipeline.networks.runner import explaining_out_of_memory
from stores.errors import Pool5Error

T = TypeVar("T")
LONGEST_CAUSE = 200  # characters


class Loaded(NamedTuple, Generic[T]):
    """The result of the first loader that worked."""

    name: str
    value: T
    notes: list[str]  # a line for the user if a faster loader failed, or else none


def first_that_loads(loaders: Mapping[str, Callable[[], T]], remedy: str) -> Loaded[T]:
    """Call the loaders in order until one does not raise. If all do, the error ends with `remedy`."""
    failures = []
    for name, load in loaders.items():
        try:
            with explaining_out_of_memory():
                value = load()
        except (Pool5Error, MemoryError):
            raise  # such as wrong weights, which no other loader would mend
        except Exception as error:
            failures.append(f"{name} ({first_line(error)[:LONGEST_CAUSE]})")
            continue
        notes = [f"The start-up check failed for {failures[0]}. Going on with {name}."] if failures else []
        return Loaded(name, value, notes)
    raise Pool5Error(f"The start-up check failed for {', and for '.join(failures)}. {remedy}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
