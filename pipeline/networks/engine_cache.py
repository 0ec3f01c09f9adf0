"""Keeps the engines that `embed` has loaded, so that the next call finds its networks ready. It imports no torch."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.specs import Features, choose, split
from stores.files import StrPath
from stores.manifest import Recipe

if TYPE_CHECKING:
    from pipeline.networks.in_process import InProcessEngine

MOST_LOADED = 4


class EngineCache:
    """Holds the most recently used engines, and lets one thread at a time use them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._engines: dict[str, InProcessEngine] = {}  # by what was asked for, and the most recently used last
        self._from_before_fork: list[InProcessEngine] = []
        os.register_at_fork(after_in_child=self._after_fork)

    @contextmanager
    def using(
        self, features: Features, device: str | None, weights: StrPath | None, recipes: dict[str, Recipe]
    ) -> Iterator["InProcessEngine"]:
        """The engine for these arguments of `embed`, loaded if need be. Other threads wait until the block ends."""
        folder = None if weights is None else Path(weights).expanduser().absolute()
        with self._lock:
            yield self._engine(features, device, folder, recipes)

    def clear(self) -> None:
        with self._lock:
            while self._engines:
                _, engine = self._engines.popitem()
                engine.close()

    def _engine(
        self, features: Features, device: str | None, weights: Path | None, recipes: dict[str, Recipe]
    ) -> "InProcessEngine":
        from pipeline.networks.in_process import EngineRequest, InProcessEngine

        entries = split(features)
        working_folder = os.getcwd() if any(source for _, source in entries) else None  # NAME=FOLDER may be relative
        key = json.dumps([entries, working_folder, device, str(weights), recipes], sort_keys=True)
        engine = self._engines.pop(key, None)
        if engine is not None and engine.is_outdated():
            engine.close()
            engine = None
        if engine is None:
            specs = choose(features, None, recipes, weights)
            if len(self._engines) == MOST_LOADED:
                oldest = next(iter(self._engines))
                self._engines.pop(oldest).close()
            engine = InProcessEngine(EngineRequest(specs, device, weights))
        self._engines[key] = engine
        return engine

    def _after_fork(self) -> None:
        """A child has none of the engines' threads, so it can neither use nor close them."""
        self._lock = threading.Lock()
        self._from_before_fork.extend(self._engines.values())
        self._engines.clear()
