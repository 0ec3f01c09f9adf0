"""torch sends some of its operations through Triton, which builds C code on first use. That can fail."""

import functools
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import torch

log = logging.getLogger("pool5")


@functools.cache
def try_triton(device: torch.device) -> None:
    """Run one such operation now. If it fails, say so and have torch use its plain operations."""
    overrides = getattr(torch.backends, "python_native", None)  # torch 2.11 has none
    if overrides is None or not overrides.triton.enabled:
        return
    column = torch.ones(2, 16, 1, device=device)
    with tempfile.TemporaryFile("w+", errors="replace") as compiler_output:
        try:
            with _errors_to(compiler_output):
                # Outer products go to Triton. CAMN's backward pass has them.
                total = torch.bmm(column, column.mT).sum().item()
            if total != 2 * 16 * 16:
                raise ArithmeticError("it gave a wrong result")
        except Exception as error:  # Triton, the compiler and the driver each have their own
            overrides.triton.enabled = False
            compiler_output.seek(0)
            cause = "Python.h is missing" if "Python.h" in compiler_output.read() else str(error) or repr(error)
            log.warning(
                f"Triton does not work here ({cause.splitlines()[0]}), so torch's plain operations are used. "
                "It needs gcc and Python's headers."
            )


@contextmanager
def _errors_to(file: IO[str]) -> Iterator[None]:
    """Send this process's standard error, and so its children's, to a file."""
    sys.stderr.flush()
    original = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
