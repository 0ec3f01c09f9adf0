"""Three multimodal models that train from a feature store: CAMN, CQA and possession."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.runs.run import Run, load
    from models.training.train import train
    from models.training.update import update

__all__ = ["Run", "load", "train", "update"]


def __getattr__(name: str) -> Any:
    # On demand, so that the parts that need no torch start quickly.
    if name not in __all__:
        raise AttributeError(f"module 'models' has no attribute {name!r}")
    # Read when torch loads. By default its idle threads spin for milliseconds, which on a shared
    # machine takes the core from the thread that they are waiting for, and slows small steps many times.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    return getattr(import_module("models.runs.run" if name in ("Run", "load") else f"models.training.{name}"), name)
