"""Which held-out predictions calibrate which model. No row calibrates the scores that it is tested on."""

from dataclasses import dataclass
from itertools import chain

from models.runs.calibration import Calibration
from models.runs.predictions import Predictions


@dataclass
class HeldOutPredictions:
    """What each split's model predicted for its validation and test parts, before calibration."""

    validations: list[list[Predictions]]  # by split; empty where a split has no such part
    tests: list[list[Predictions]]
    by_time: bool  # whether the rows were split by time

    def calibrated_tests(self) -> list[list[Predictions]]:
        return [self._for_split(number).applied(parts) for number, parts in enumerate(self.tests)]

    def for_saved_model(self, refit: bool) -> Calibration:
        """A refit has no held-out rows. It is trained as the measured models were, so it uses theirs."""
        if not refit:
            return self._for_split(len(self.tests) - 1)
        if self.by_time and self.validations[-1]:
            # Like new rows, these follow the training rows at once. The test rows come after a gap, and score worse.
            return Calibration.fit(self.validations[-1])
        return Calibration.fit(chain(*self.validations, *self.tests))

    def notes(self, saved: Calibration) -> list[str]:
        """A warning if the saved calibration leaves out some task."""
        tasks = dict.fromkeys(part.task for part in chain(*self.tests))
        uncalibrated = [task for task in tasks if task not in saved.weights]
        if saved.weights and not uncalibrated:
            return []
        which = f"the scores for {', '.join(uncalibrated)}" if saved.weights else "the scores"
        return [f"No validation row could calibrate {which}, so they may overstate. Raise validation_share."]

    def _for_split(self, number: int) -> Calibration:
        if self.by_time and number > 0:
            # The earlier folds' test rows are in this fold's past, and came after a gap as its own do.
            return Calibration.fit(chain(self.validations[number], *self.tests[:number]))
        if self.validations[number]:
            return Calibration.fit(self.validations[number])
        return Calibration.fit(chain(*self.tests[:number], *self.tests[number + 1 :]))
