"""What every worker process needs, imported once before they are forked."""

import importlib
import sys

MODULES = ("pipeline.execution.task", "h5py", "PIL.PngImagePlugin")


class _NoPandas:
    """Where pandas is installed, Arrow takes a third of a second to import it, only to see that a list is a list."""

    def find_spec(self, name: str, *context: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def preload() -> None:
    sys.meta_path.insert(0, _NoPandas())
    for name in MODULES:
        importlib.import_module(name)
