"""The one training loop."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from tqdm import tqdm

from models.config import Config
from models.devices import autocast
from models.training.adam import Adam
from models.training.checkpoint import Stage
from models.training.loader import Batch, prefetch
from stores.errors import Pool5Error

CHECKPOINT_SHARE = 0.05  # of training time at most, so that very short epochs are not all saved
MIN_STEPS = 40  # in an epoch of a small table: with fewer, patience ends before learning starts


class Trainer:
    """Trains the stages of one run. A phase is one call of a model's `fit`: a fold or the refit."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        checkpoints: Path | None = None,
        progress: bool = False,
        encoders: Mapping[str, str] | None = None,
    ) -> None:
        """`encoders` is the run's growing record of text encoders. A checkpoint made with others is not resumed."""
        self.encoders = {} if encoders is None else encoders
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
        learning_rate: float | None = None,
        steps: int | None = None,
        least_steps: int = 1,
    ) -> None:
        """Train one stage with Adam, and leave the network at its best epoch, in eval mode.

        `batches` gives one pass of `steps` batches, and runs in another thread. An epoch has as many
        passes as make `least_steps`. `validate` gives a score, higher being better. Without it, a stage
        that was validated in earlier phases runs for as many epochs as were best there. Parameters that
        require no gradient stay frozen.
        """
        key = f"{self.phase} {name}".strip()
        epochs = self.config.epochs if epochs is None else epochs
        if validate is None and name in self.best_epochs:
            epochs = statistics.median_high(self.best_epochs[name])
        network.to(self.device)
        stage = Stage(network, Adam(network.parameters(), self.config.weight_decay))
        path = (
            self.checkpoints and self.checkpoints / f"{_number(key + ''.join(self.encoders.values())):016x}.safetensors"
        )
        if path and path.exists():
            stage.load(path)
            self.say(f"{key}: resuming after epoch {len(stage.curve)}")

        first, passes = len(stage.curve), math.ceil(least_steps / steps) if steps else 1
        while (done := len(stage.curve)) < epochs:
            if done - stage.best_epoch >= self.config.patience:
                break
            started, label = time.perf_counter(), f"{key} epoch {done + 1}"
            rate = (learning_rate or self.config.learning_rate) * self.config.learning_rate_decay**done
            # Seeded by its name, an epoch does the same whether or not the run was resumed.
            epoch = chain.from_iterable(map(batches, repeat(self._seed(label), passes)))
            record = {"loss": self._epoch(stage, epoch, loss, rate, label, steps and steps * passes)}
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
        network.eval()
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
        rate: float,
        label: str,
        steps: int | None,
    ) -> float:
        """The mean loss. Nothing is read back from the device until the epoch ends."""
        stage.network.train()
        total, count = torch.zeros((), device=self.device), 0
        hidden = None if self.progress else True  # None shows the bar on a terminal only
        for batch in tqdm(prefetch(batches, self.device), label, steps, leave=False, disable=hidden):
            with autocast(self.device, self.config.precision):
                value = loss(batch)
            value.backward()
            if self.config.clip:
                nn.utils.clip_grad_norm_(stage.optimizer.parameters, self.config.clip, foreach=True)
            stage.optimizer.step(rate)
            total += value.detach()
            count += 1
        mean = total.item() / max(count, 1)
        if not math.isfinite(mean):
            raise Pool5Error(f"The loss diverged in {label}. Lower learning_rate with --set.")
        return mean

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
