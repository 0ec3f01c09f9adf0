"""The peers that pool5 is timed against must do the work that they are timed for."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from benchmarks import peers

CONVERT_A_MODEL = """
import torch
from benchmarks.openvino_peer import import_openvino
import_openvino().convert_model(torch.nn.ReLU(), example_input=torch.zeros(1))
"""


@pytest.mark.skipif(not find_spec("openvino"), reason="needs the bench extra")
def test_openvino_never_loads_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was loaded')")
    root = Path(__file__).parents[3]
    options = {"cwd": root, "env": os.environ | {"PYTHONPATH": str(tmp_path)}, "capture_output": True, "text": True}
    unguarded = subprocess.run([sys.executable, "-c", "import openvino"], **options)
    assert "telemetry was loaded" in unguarded.stderr
    guarded = subprocess.run([sys.executable, "-c", CONVERT_A_MODEL], **options)
    assert guarded.returncode == 0, guarded.stderr


@pytest.mark.parametrize("write", [peers.write_in_turn, peers.write_in_a_thread])
def test_every_row_is_written_in_its_place(write, device, tmp_path):
    rows = torch.arange(100.0).view(50, 2)
    with h5py.File(tmp_path / "peer.h5", "w") as file:
        file.create_dataset("rows", rows.shape, "f2")
        write(file, ((start, {"rows": rows[start : start + 3].to(device)}) for start in range(0, 50, 3)))
        assert np.array_equal(file["rows"], rows.numpy())
