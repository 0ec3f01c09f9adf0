"""Keeping the cost of imports down, in the processes that are pool5's own."""

import importlib
import sys

import pyarrow as pa

WORKER_MODULES = ("pipeline.execution.tasks.run", "h5py", "PIL.PngImagePlugin")


def import_worker_modules() -> None:
    """Import what every worker process needs, once, before they are forked."""
    stop_arrow_importing_pandas()
    for name in WORKER_MODULES:
        importlib.import_module(name)


def stop_arrow_importing_pandas() -> None:
    """Where pandas is installed, Arrow takes a third of a second to import it, only to see that a list is a list.

    Arrow looks for pandas once, so pandas is hidden during that look. Arrow then no longer recognises pandas objects,
    so never call this in a user's program.
    """
    finder = _HidePandas()
    sys.meta_path.insert(0, finder)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


class _HidePandas:
    """An import hook under which pandas is not found, unless it is imported already."""

    def find_spec(self, name: str, *context: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
