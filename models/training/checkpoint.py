"""A stage's training state, in one safetensors file that is replaced whole."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from models.training.adam import Adam
from stores.errors import InputError
from stores.files import atomic_path


@dataclass
class Stage:
    network: nn.Module
    optimizer: Adam
    curve: list[dict[str, float]] = field(default_factory=list)  # an entry for each finished epoch
    best: dict[str, Tensor] = field(default_factory=dict)  # weights at the best validation score

    @property
    def best_epoch(self) -> int:
        """The first epoch with the highest validation score; without any, the last."""
        scores = [epoch["validation"] for epoch in self.curve if "validation" in epoch]
        return int(np.argmax(scores)) + 1 if scores else len(self.curve)

    def save(self, path: Path, finished: bool) -> None:
        groups = {"network": self.network.state_dict()}
        if not finished:
            groups["best"] = self.best
            groups |= {f"adam{i}": s for i, s in enumerate(self.optimizer.state)}
        tensors = {f"{group}/{name}": t for group in groups for name, t in groups[group].items()}
        save_tensors(tensors, path, {"curve": json.dumps(self.curve)})

    def load(self, path: Path) -> None:
        tensors, metadata = load_tensors(path)
        groups: dict[str, dict[str, Any]] = {}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        self.curve = json.loads(metadata["curve"])
        self.network.load_state_dict(groups.pop("network"))
        self.best = groups.pop("best", {})
        for group, values in groups.items():
            for name, value in values.items():
                self.optimizer.state[int(group.removeprefix("adam"))][name].copy_(value)


def save_tensors(
    tensors: Mapping[str, Tensor | np.ndarray], path: Path, metadata: dict[str, str] | None = None
) -> None:
    # Copies, because safetensors refuses views of shared memory such as an LSTM's weights.
    copies = {
        name: torch.tensor(value).contiguous()
        if isinstance(value, np.ndarray)
        else value.detach().to("cpu", copy=True).contiguous()
        for name, value in tensors.items()
    }
    with atomic_path(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors ignores the umask, and lets only the owner read
        save_file(copies, temporary, metadata)
        temporary.chmod(mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it, or train a new run.") from None
