"""The one training loop."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from tqdm import tqdm

from models.checkpoint import Stage
from models.config import Config
from models.devices import autocast
from models.loader import Batch, prefetch
from stores.errors import Pool5Error

CHECKPOINT_SHARE = 0.05  # of training time at most, so that very short epochs are not all saved


class Trainer:
    """Trains the stages of one run. A phase is one call of a model's `fit`: a fold or the refit."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        checkpoints: Path | None = None,
        progress: bool = False,
    ) -> None:
        self.config = config
        self.device = device
        self.checkpoints = checkpoints
        self.progress = progress
        self.phase = ""
        self.curves: dict[str, list[dict[str, float]]] = {}
        self.best_epochs: dict[str, list[int]] = {}
        self._next_checkpoint = 0.0

    def begin(self, phase: str) -> None:
        self.phase = phase
        self._seed(phase)

    def fit(
        self,
        name: str,
        network: nn.Module,
        batches: Callable[[np.random.Generator], Iterable[Batch]],
        loss: Callable[[Batch], Tensor],
        validate: Callable[[], float] | None = None,
        *,
        epochs: int | None = None,
        patience: int | None = None,
        learning_rate: float | None = None,
        parameters: Iterable[Any] | None = None,
        steps: int | None = None,
    ) -> None:
        """Train one stage with Adam, and leave the network at its best epoch, in eval mode.

        `batches` gives one epoch and runs in another thread. `validate` gives a score, higher
        being better. Without it, a stage that was validated in earlier phases runs for as many
        epochs as were best there. Parameters that require no gradient stay frozen.
        """
        key = f"{self.phase} {name}".strip()
        epochs = self.config.epochs if epochs is None else epochs
        if validate is None and name in self.best_epochs:
            epochs = statistics.median_high(self.best_epochs[name])
        network.to(self.device)
        stage = Stage(network, self._optimizer(network, parameters, learning_rate))
        rates = [group["lr"] for group in stage.optimizer.param_groups]
        path = self.checkpoints and self.checkpoints / f"{_number(key):016x}.safetensors"
        if path and path.exists():
            stage.load(path)
            self.say(f"{key}: resuming after epoch {len(stage.curve)}")

        first = len(stage.curve)
        while (done := len(stage.curve)) < epochs:
            if done - stage.best_epoch >= (patience or self.config.patience):
                break
            started, label = time.perf_counter(), f"{key} epoch {done + 1}"
            for group, rate in zip(stage.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * self.config.learning_rate_decay**done
            # Seeded by its name, an epoch does the same whether or not the run was resumed.
            epoch = batches(self._seed(label))
            record = {"loss": self._epoch(stage, epoch, loss, label, steps)}
            network.eval()
            if validate:
                with torch.no_grad(), autocast(self.device, self.config.precision):
                    record["validation"] = float(validate())
            stage.curve.append(record | {"seconds": time.perf_counter() - started})
            if validate and stage.best_epoch == done + 1:
                stage.best = {k: v.detach().clone() for k, v in network.state_dict().items()}
            self.say(f"{label}: " + ", ".join(f"{k} {v:.4g}" for k, v in stage.curve[-1].items()))
            if path and time.perf_counter() >= self._next_checkpoint:
                self._save(stage, path, finished=False)

        if stage.best:
            network.load_state_dict(stage.best)
        if path and path.exists() and len(stage.curve) > first:
            self._save(stage, path, finished=True)
        network.eval().zero_grad()
        self.curves[key] = stage.curve
        if validate:
            self.best_epochs.setdefault(name, []).append(stage.best_epoch)
        self._seed(f"{key} finished")

    def say(self, message: str) -> None:
        if self.progress:
            tqdm.write(message, file=sys.stderr)

    def _epoch(
        self,
        stage: Stage,
        batches: Iterable[Batch],
        loss: Callable[[Batch], Tensor],
        label: str,
        steps: int | None,
    ) -> float:
        """The mean loss. Nothing is read back from the device until the epoch ends."""
        stage.network.train()
        trained = [p for group in stage.optimizer.param_groups for p in group["params"]]
        total, count = torch.zeros((), device=self.device), 0
        hidden = None if self.progress else True  # None shows the bar on a terminal only
        for batch in tqdm(prefetch(batches, self.device), label, steps, leave=False, disable=hidden):
            with autocast(self.device, self.config.precision):
                value = loss(batch)
            stage.optimizer.zero_grad()
            value.backward()
            if self.config.clip:
                nn.utils.clip_grad_norm_(trained, self.config.clip, foreach=True)
            stage.optimizer.step()
            total += value.detach()
            count += 1
        mean = total.item() / max(count, 1)
        if not math.isfinite(mean):
            raise Pool5Error(f"The loss diverged in {label}. Lower learning_rate with --set.")
        return mean

    def _optimizer(
        self, network: nn.Module, parameters: Iterable[Any] | None, learning_rate: float | None
    ) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            parameters or [p for p in network.parameters() if p.requires_grad],
            lr=learning_rate or self.config.learning_rate,
            weight_decay=self.config.weight_decay,
            fused=True,
        )

    def _save(self, stage: Stage, path: Path, finished: bool) -> None:
        started = time.perf_counter()
        stage.save(path, finished)
        self._next_checkpoint = started + (time.perf_counter() - started) / CHECKPOINT_SHARE

    def _seed(self, label: str) -> np.random.Generator:
        seed = _number(f"{self.config.seed} {label}")
        torch.manual_seed(seed)
        return np.random.default_rng(seed)


def _number(label: str) -> int:
    return xxhash.xxh3_64_intdigest(label.encode())
