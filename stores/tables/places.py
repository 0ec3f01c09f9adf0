"""The file and line that each row of a table came from, for error messages."""

from collections.abc import Sequence

import numpy as np


class Places:
    """Names the place of each row in its file: `places[3]` is "posts.csv, line 5".

    When a file is added to an earlier table, the earlier rows have negative numbers.
    """

    def __init__(self, name: str, unit: str, numbers: Sequence[int] | np.ndarray) -> None:
        self.name = name  # of the file
        self.unit = unit  # what the numbers count, such as "line" or "row"
        self.numbers = np.asarray(numbers, np.int64)

    @classmethod
    def of_rows(cls, name: str, count: int) -> "Places":
        """Rows 1 to `count`."""
        return cls(name, "row", np.arange(1, count + 1))

    def with_numbers(self, numbers: np.ndarray) -> "Places":
        return Places(self.name, self.unit, numbers)

    def __getitem__(self, row: int) -> str:
        number = self.numbers[row]
        if number < 0:
            return f"the earlier table, row {-number}"
        return f"{self.name}, {self.unit} {number}"
