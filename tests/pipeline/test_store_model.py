"""A short run of `store_model.py`."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)
def test_random_histories_agree_with_the_model():
    command = [sys.executable, "-m", "tests.pipeline.store_model", "1", "40"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "agreed with the model" in done.stdout, done.stderr
