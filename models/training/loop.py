"""The one training loop."""

import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from tqdm import tqdm

from models.config import Config
from models.devices import autocast, inference
from models.training.checkpoint import Checkpoints, Curve, Stage, best_epoch
from models.training.loader import Batch, prefetch
from stores.errors import Pool5Error

MIN_STEPS = 40  # in an epoch of a small table: with fewer, patience ends before learning starts

Batches = Callable[[np.random.Generator], Iterable[Batch]]
Loss = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Trainer:
    """Trains the networks of one phase of a run: one fold, or the refit. Each call of `fit` is one stage."""

    config: Config
    device: torch.device
    phase: str = ""  # such as "fold 2" or "refit"
    planned_epochs: Mapping[str, int] = field(default_factory=dict)  # by stage, for those that are not validated
    checkpoints: Checkpoints | None = None
    progress: bool = False
    curves: dict[str, Curve] = field(default_factory=dict)  # output only: the curve of each finished stage

    def fit(
        self,
        name: str,
        network: nn.Module,
        batches: Batches,
        loss: Loss,
        validate: Callable[[], float] | None = None,
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        steps: int | None = None,
        least_steps: int = 1,
    ) -> int:
        """Train a network with Adam, and leave it at its best epoch, in eval mode. Gives that epoch's number.

        `batches` gives one pass of `steps` batches, and runs in another thread. An epoch has as many passes as
        make `least_steps`. `validate` gives a score, higher being better. Without it, the stage runs for its
        `planned_epochs` if it has any. Parameters that require no gradient stay frozen.
        """
        if validate is None and name in self.planned_epochs:
            epochs = self.planned_epochs[name]
        elif epochs is None:
            epochs = self.config.epochs
        first_rate = learning_rate or self.config.learning_rate
        passes = math.ceil(least_steps / steps) if steps else 1
        stage = self._start(name, network)
        resumed_epochs = len(stage.curve)

        for done in range(resumed_epochs, epochs):
            if done - best_epoch(stage.curve) >= self.config.patience:
                break
            started = time.perf_counter()
            label = f"{stage.name} epoch {done + 1}"
            rate = first_rate * self.config.learning_rate_decay**done
            rng = self.seed(label)  # by its name, so that a resumed run does the same as an unbroken one
            epoch = _repeated(batches, passes, rng)
            record = {"loss": self._epoch(stage, epoch, loss, rate, label, steps and steps * passes)}
            if validate:
                with inference(self.device, self.config.precision):
                    record["validation"] = float(validate())
            record["seconds"] = time.perf_counter() - started
            stage.curve.append(record)
            if validate and best_epoch(stage.curve) == done + 1:
                stage.best_weights = {key: value.detach().clone() for key, value in network.state_dict().items()}
            self.say(f"{label}: " + ", ".join(f"{key} {value:.4g}" for key, value in record.items()))
            if self.checkpoints:
                self.checkpoints.save_if_due(stage)

        if stage.best_weights:
            network.load_state_dict(stage.best_weights)
        if self.checkpoints and len(stage.curve) > resumed_epochs:
            self.checkpoints.finish(stage)
        network.eval()
        self.curves[name] = stage.curve
        self.seed(f"{stage.name} finished")  # the next network's first weights must not depend on a resume
        return best_epoch(stage.curve)

    def full_name(self, stage: str) -> str:
        return f"{self.phase} {stage}".strip()

    def seed(self, label: str) -> np.random.Generator:
        """Seed torch from the run's seed and this label, and give a NumPy generator with the same seed."""
        seed = xxhash.xxh3_64_intdigest(f"{self.config.seed} {label}".encode())
        torch.manual_seed(seed)
        return np.random.default_rng(seed)

    def say(self, message: str) -> None:
        if self.progress:
            tqdm.write(message, file=sys.stderr)

    def _start(self, name: str, network: nn.Module) -> Stage:
        network.to(self.device)
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(trainable, weight_decay=self.config.weight_decay, fused=True)
        stage = Stage(self.full_name(name), network, optimizer)
        if self.checkpoints and self.checkpoints.resume(stage):
            self.say(f"{stage.name}: resuming after epoch {len(stage.curve)}")
        return stage

    def _epoch(
        self, stage: Stage, batches: Iterable[Batch], loss: Loss, rate: float, label: str, steps: int | None
    ) -> float:
        """Gives the mean loss. Nothing is read back from the device until the epoch ends."""
        (group,) = stage.optimizer.param_groups
        group["lr"] = rate
        total = torch.zeros((), device=self.device)
        count = 0
        hidden = None if self.progress else True  # None shows the bar on a terminal only
        stage.network.train()
        for batch in tqdm(prefetch(batches, self.device), label, steps, leave=False, disable=hidden):
            with autocast(self.device, self.config.precision):
                value = loss(batch)
            value.backward()
            if self.config.clip:
                nn.utils.clip_grad_norm_(group["params"], self.config.clip, foreach=True)
            stage.optimizer.step()
            stage.optimizer.zero_grad()
            total += value.detach()
            count += 1
        stage.network.eval()
        mean = total.item() / max(count, 1)
        if not math.isfinite(mean):
            raise Pool5Error(f"The loss diverged in {label}. Lower learning_rate with --set.")
        return mean


def median_best_epochs(trainers: Iterable[Trainer]) -> dict[str, int]:
    """For each stage that these trainers validated, the median of its best epochs."""
    best = defaultdict(list)
    for trainer in trainers:
        for name, curve in trainer.curves.items():
            if any("validation" in epoch for epoch in curve):
                best[name].append(best_epoch(curve))
    return {name: statistics.median_high(epochs) for name, epochs in best.items()}


def _repeated(batches: Batches, passes: int, rng: np.random.Generator) -> Iterator[Batch]:
    for _ in range(passes):
        yield from batches(rng)
