"""Three multimodal models that train from a feature store (camn/, cqa/, possession/), and the code that they share."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.runs.run import Run, load
    from models.training.train import train
    from models.training.update import update

__all__ = ["Run", "load", "train", "update"]

_MODULES = {
    "Run": "models.runs.run",
    "load": "models.runs.run",
    "train": "models.training.train",
    "update": "models.training.update",
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that commands that need no torch start quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'models' has no attribute {name!r}")
    return resolve_name(f"{_MODULES[name]}:{name}")
