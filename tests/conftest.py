import os

import pandas  # noqa: F401  (or the first command that a test runs would hide it from Arrow for all later tests)
import pytest

os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # as the commands do: the tests run side by side


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")
