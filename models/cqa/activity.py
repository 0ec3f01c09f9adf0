"""The chance that any expert answers a question. The networks learn only from questions that one did answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.cqa.labels import EXPERTS, Labels, known_rows
from stores.tables import Table

NOW = np.iinfo(np.int64).max  # a question without a time is read as asked now, and is in nobody's recent past
SHORTEST_WINDOW = 50  # questions,
SHORTEST_SHARE = 0.02  # and of all of them: a busy forum's last hours are unanswered only because they are new
CHANGE = 3.0  # standard errors between two periods' shares


def asked_at(table: Table) -> np.ndarray:
    if table.times is None:
        return np.full(len(table), NOW)
    return np.where(table.arrow["created_at"].is_valid().to_numpy(), table.times, NOW)


@dataclass
class Activity:
    """Which earlier questions an expert answered, oldest first. All fields are arrays, so it is saved as it is."""

    times: np.ndarray
    answered: np.ndarray
    window: np.ndarray  # the shortest, in questions
    change: np.ndarray

    @classmethod
    def of(cls, tables: Sequence[Table], experts: Labels) -> "Activity":
        tables = [table.take(known_rows(EXPERTS, table)) for table in tables]
        times = np.concatenate([asked_at(table) for table in tables])
        return cls.from_answers(times, np.concatenate([experts.matrix(table).any(1) for table in tables]))

    @classmethod
    def from_answers(cls, times: np.ndarray, answered: np.ndarray) -> "Activity":
        if times.min() == times.max():  # then they are in the file's order, which may be that of the labels
            times = np.full(len(times), NOW)
        order = np.argsort(times, kind="stable")
        window = max(SHORTEST_WINDOW, round(SHORTEST_SHARE * len(times)))
        return cls(times[order], answered[order], np.array(window), np.array(CHANGE))

    def chances(self, table: Table) -> np.ndarray:
        """The answered share of the questions before each one, back to when that share last changed clearly.

        A steady forum thus gets the share of its whole history, and one whose experts have left gets its new one.
        """
        ends = np.searchsorted(self.times, asked_at(table))
        totals, overall = np.append(0, np.cumsum(self.answered)), self.answered.mean()
        window = int(self.window)
        starts, steady = (ends - window).clip(0), np.ones(len(ends), bool)
        while window < len(self.times):
            window *= 2
            earlier = (ends - window).clip(0)
            newer_count, older_count = (ends - starts).clip(1), (starts - earlier).clip(1)
            newer, older = totals[ends] - totals[starts], totals[starts] - totals[earlier]
            both = (newer + older) / (newer_count + older_count)
            error = np.sqrt(both * (1 - both) * (1 / newer_count + 1 / older_count))
            steady &= np.abs(newer / newer_count - older / older_count) <= self.change * error
            starts = np.where(steady, earlier, starts)
        return (totals[ends] - totals[starts] + overall) / (ends - starts + 1)  # smoothed by one average question
