"""The phases of a run: a model is fitted once for each split, and then once more on all rows."""

from dataclasses import dataclass, field
from typing import Any

from models.base import Model
from models.config import Config
from models.resources import Resources
from models.training.checkpoint import Checkpoints, Curve
from models.training.loop import Trainer, median_best_epochs
from stores.tables import Table


@dataclass
class Phases:
    """Gives each phase a trainer of its own, and passes on the epochs that validation chose in the earlier ones."""

    config: Config
    resources: Resources
    checkpoints: Checkpoints
    trainers: list[Trainer] = field(default_factory=list)  # of the finished phases

    def fit(self, phase: str, model: Model[Any], train: Table, validation: Table | None) -> None:
        trainer = Trainer(
            self.config,
            self.resources.device,
            phase,
            planned_epochs=median_best_epochs(self.trainers),
            checkpoints=self.checkpoints,
            progress=self.resources.progress,
        )
        trainer.seed(phase)
        model.fit(train, validation, trainer)
        self.trainers.append(trainer)

    def curves(self) -> dict[str, Curve]:
        """The learning curve of every stage of every phase."""
        return {trainer.full_name(name): curve for trainer in self.trainers for name, curve in trainer.curves.items()}
