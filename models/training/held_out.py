"""Which held-out predictions calibrate which model. No row calibrates the scores that it is tested on."""

from dataclasses import dataclass, field
from itertools import chain

from models.runs.calibration import Calibration
from models.runs.predictions import Predictions
from models.training.splits import Split


@dataclass
class HeldOut:
    """The predictions of each split's model, before calibration."""

    validations: list[list[Predictions]] = field(default_factory=list)
    tests: list[list[Predictions]] = field(default_factory=list)
    by_time: bool = False

    def begin(self, split: Split) -> None:
        self.validations.append([])
        self.tests.append([])
        self.by_time = split.kind == "time"

    def calibrated_tests(self) -> list[list[Predictions]]:
        return [self._for_split(number).applied(parts) for number, parts in enumerate(self.tests)]

    def for_saved_model(self, refit: bool) -> Calibration:
        """A refit has no held-out rows, and is trained as the measured models were, so it takes theirs."""
        if not refit:
            return self._for_split(len(self.tests) - 1)
        if self.by_time and self.validations[-1]:
            # Like new rows, these follow the training rows at once. The test rows come after a gap, and score worse.
            return Calibration.fit(self.validations[-1])
        return Calibration.fit(chain(*self.validations, *self.tests))

    def notes(self, saved: Calibration) -> list[str]:
        tasks = dict.fromkeys(part.task for part in chain(*self.tests) if part.task not in saved.weights)
        if saved.weights and not tasks:
            return []
        which = f"the scores for {', '.join(tasks)}" if saved.weights else "the scores"
        return [f"No validation row could calibrate {which}, so they may overstate. Raise validation_share."]

    def _for_split(self, number: int) -> Calibration:
        """From its validation rows, or if it has none from the other folds' test rows."""
        if self.by_time and number:  # the earlier folds' test rows are in its past, and came after a gap as its own do
            return Calibration.fit(chain(self.validations[number], *self.tests[:number]))
        others = (parts for other, parts in enumerate(self.tests) if other != number)
        return Calibration.fit(self.validations[number] or chain(*others))
