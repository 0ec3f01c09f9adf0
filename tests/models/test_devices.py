"""Training chooses its device as extraction does, and does not depend on Triton."""

import os
import subprocess
from unittest.mock import Mock

import pytest
import torch

from models import devices, triton_trial
from stores import InputError
from tests.pipeline.networks.test_device import H100, V100, pretend

CPU = torch.device("cpu")


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(devices.log, "warning", lines.append)
    triton_trial.try_triton.cache_clear()
    yield lines
    triton_trial.try_triton.cache_clear()


@pytest.fixture
def triton():
    if not hasattr(torch.backends, "python_native"):
        pytest.skip("this torch sends nothing through Triton")
    yield torch.backends.python_native.triton
    torch.backends.python_native.triton.enabled = True


def test_training_says_why_it_leaves_a_gpu_idle(said, monkeypatch):
    pretend(monkeypatch, [V100])
    assert devices.prepare_device(None) == CPU
    assert len(said) == 1 and "CUDA=12" in said[0]
    with pytest.raises(InputError, match="CUDA=12"):
        devices.prepare_device("cuda")


def test_triton_is_tried_on_a_gpu_only(monkeypatch):
    pretend(monkeypatch, [H100, H100])
    monkeypatch.setattr(devices, "try_triton", (tried := []).append)
    chosen = [devices.prepare_device(name) for name in (None, "cuda:1", "cpu")]
    assert chosen == [*tried, CPU] and list(map(str, tried)) == ["cuda", "cuda:1"]


def without_a_compiler(*tensors):
    raise RuntimeError("Failed to find C compiler.\nPlease specify via CC")


def without_headers(*tensors):
    os.write(2, b"driver.c:9:10: fatal error: Python.h: No such file or directory\n")
    raise subprocess.CalledProcessError(1, ["gcc"])


@pytest.mark.parametrize(
    ("bmm", "cause"),
    [
        (without_a_compiler, "C compiler"),
        (without_headers, "Python.h is missing"),
        (lambda *tensors: torch.zeros(2, 16, 16), "wrong result"),
    ],
)
def test_a_triton_that_fails_is_turned_off_with_one_line(bmm, cause, triton, said, monkeypatch, capfd):
    monkeypatch.setattr(torch, "bmm", bmm)
    triton_trial.try_triton(CPU)
    triton_trial.try_triton(CPU)
    assert not triton.enabled
    assert len(said) == 1 and cause in said[0] and "\n" not in said[0]
    assert capfd.readouterr().err == ""


def test_a_triton_that_works_stays_on(triton, said):
    triton_trial.try_triton(CPU)
    assert triton.enabled and not said


def test_a_torch_without_overrides_is_left_alone(said, monkeypatch):
    monkeypatch.setattr(torch, "backends", object())
    monkeypatch.setattr(torch, "bmm", bmm := Mock())
    triton_trial.try_triton(CPU)
    assert not said and not bmm.called
