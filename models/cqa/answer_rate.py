"""The chance that any expert answers a question. The networks learn only from questions that an expert did answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.cqa.labels import EXPERTS, Labels, known_rows
from stores.tables import Table

NOW = np.iinfo(np.int64).max  # the time of a question that has none, so that it comes before no other question
# The shortest window has at least this many questions, and at least this share of all of them:
# a busy forum's last hours are unanswered only because they are new.
MIN_WINDOW = 50
MIN_WINDOW_SHARE = 0.02
CLEAR_CHANGE = 3.0  # standard errors between the answered shares of two periods


def asked_at(table: Table) -> np.ndarray:
    """Each question's time, or NOW."""
    if table.times is None:
        return np.full(len(table), NOW)
    return np.where(table.arrow["created_at"].is_valid().to_numpy(), table.times, NOW)


@dataclass
class AnswerRate:
    """Records which past questions an expert answered, oldest first. A run saves its fields as they are."""

    times: np.ndarray
    answered: np.ndarray
    window: np.ndarray  # a scalar: the questions in the shortest window
    change: np.ndarray  # a scalar: the CLEAR_CHANGE of the run

    @classmethod
    def of(cls, tables: Sequence[Table], experts: Labels) -> "AnswerRate":
        tables = [table.take(known_rows(EXPERTS, table)) for table in tables]
        times = np.concatenate([asked_at(table) for table in tables])
        answered = np.concatenate([experts.matrix(table).any(1) for table in tables])
        return cls.from_answers(times, answered)

    @classmethod
    def from_answers(cls, times: np.ndarray, answered: np.ndarray) -> "AnswerRate":
        if times.min() == times.max():  # then they are in the file's order, which may be sorted by label
            times = np.full(len(times), NOW)
        order = np.argsort(times, kind="stable")
        window = max(MIN_WINDOW, round(MIN_WINDOW_SHARE * len(times)))
        return cls(times[order], answered[order], np.array(window), np.array(CLEAR_CHANGE))

    def chances(self, table: Table) -> np.ndarray:
        """For each question, the answered share of the earlier questions, back to its last clear change.

        A steady forum thus gets the share of its whole history, and one whose experts have left gets its new share.
        """
        answered_before = np.append(0, np.cumsum(self.answered))
        ends = np.searchsorted(self.times, asked_at(table))
        window = int(self.window)
        starts = (ends - window).clip(0)
        is_steady = np.ones(len(ends), bool)
        # Keep doubling each question's window while the older half that this adds is like the newer half.
        while window < len(self.times):
            window *= 2
            earlier_starts = (ends - window).clip(0)
            is_steady &= self._are_alike(answered_before, earlier_starts, starts, ends)
            starts = np.where(is_steady, earlier_starts, starts)
        answered = answered_before[ends] - answered_before[starts]
        return (answered + self.answered.mean()) / (ends - starts + 1)  # smoothed by one average question

    def _are_alike(
        self, answered_before: np.ndarray, starts: np.ndarray, middles: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """A two-proportion z-test: the questions from each start to its middle against those from there to its end."""
        older_count = (middles - starts).clip(1)
        newer_count = (ends - middles).clip(1)
        older_answered = answered_before[middles] - answered_before[starts]
        newer_answered = answered_before[ends] - answered_before[middles]
        pooled_share = (newer_answered + older_answered) / (newer_count + older_count)
        standard_error = np.sqrt(pooled_share * (1 - pooled_share) * (1 / newer_count + 1 / older_count))
        difference = np.abs(newer_answered / newer_count - older_answered / older_count)
        return difference <= self.change * standard_error
