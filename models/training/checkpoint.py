"""The state of a stage of training, and the checkpoints from which an interrupted run resumes."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from models.tensors import load_tensors, prefixed, save_tensors, under

Curve = list[dict[str, float]]  # for each finished epoch: its loss, its seconds and any validation score
CHECKPOINT_SHARE = 0.05  # of training time at most, so that very short epochs are not all saved


def best_epoch(curve: Curve) -> int:
    """The first epoch with the highest validation score, counting from 1. Without any score it is the last."""
    scores = [epoch["validation"] for epoch in curve if "validation" in epoch]
    return int(np.argmax(scores)) + 1 if scores else len(curve)


@dataclass
class Stage:
    """One network in training, with all that is needed to resume it."""

    name: str  # unique within a run, such as "fold 2 categories"
    network: nn.Module
    optimizer: torch.optim.Optimizer
    curve: Curve = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)  # at the best validation score

    def save(self, path: Path, finished: bool) -> None:
        tensors = prefixed("network", self.network.state_dict())
        if not finished:
            tensors |= prefixed("best", self.best_weights)
            for parameter, moments in self.optimizer.state_dict()["state"].items():
                tensors |= prefixed(f"adam/{parameter}", moments)
        save_tensors(tensors, path, {"curve": json.dumps(self.curve)})

    def load(self, path: Path) -> None:
        tensors, metadata = load_tensors(path)
        self.curve = json.loads(metadata["curve"])
        self.network.load_state_dict(under("network", tensors))
        self.best_weights = under("best", tensors)
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in under("adam", tensors).items():
            parameter, name = key.split("/")
            moments[int(parameter)][name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


class Checkpoints:
    """A run's folder of checkpoints. Each stage has one safetensors file, which is replaced whole."""

    def __init__(self, folder: Path, encoder_hashes: Mapping[str, str]) -> None:
        """`encoder_hashes` is a live view of the text encoders in use. A checkpoint made with others is not resumed."""
        self.folder = folder
        self.encoder_hashes = encoder_hashes
        self._next_save = 0.0  # a `perf_counter` time

    def resume(self, stage: Stage) -> bool:
        """Load the stage's checkpoint, and say whether there was one."""
        path = self._path(stage)
        if not path.exists():
            return False
        stage.load(path)
        return True

    def save_if_due(self, stage: Stage) -> None:
        if time.perf_counter() >= self._next_save:
            self._save(stage, finished=False)

    def finish(self, stage: Stage) -> None:
        """Bring the stage's checkpoint up to date, if it has one."""
        if self._path(stage).exists():
            self._save(stage, finished=True)

    def _save(self, stage: Stage, finished: bool) -> None:
        started = time.perf_counter()
        stage.save(self._path(stage), finished)
        seconds = time.perf_counter() - started
        self._next_save = started + seconds / CHECKPOINT_SHARE

    def _path(self, stage: Stage) -> Path:
        key = stage.name + "".join(self.encoder_hashes.values())
        return self.folder / f"{xxhash.xxh3_64_hexdigest(key.encode())}.safetensors"
