"""Reads and writes the statistics of each 8-bit layer's inputs. `benchmarks.calibrate` measures them."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

FOLDER = Path(__file__).parent


class InputStatistics(NamedTuple):
    """Two numbers for each input channel of a layer, measured on the calibration pictures."""

    mean: Tensor
    size: Tensor  # of a map, its usual peak in a picture; of tokens, their standard deviation


Calibration = dict[str, InputStatistics]  # by the layer's name; a layer that is left out stays in float


def load(weights_hash: str, folder: Path = FOLDER) -> Calibration:
    """The calibration for these weights. It is empty for weights that were never calibrated."""
    path = _path(weights_hash, folder)
    if not path.exists():
        return {}
    return {name: InputStatistics(*rows.float()) for name, rows in load_file(path).items()}


def save(calibration: Calibration, weights_hash: str, weights_name: str, folder: Path = FOLDER) -> Path:
    path = _path(weights_hash, folder)
    tensors = {name: torch.stack(statistics).half() for name, statistics in calibration.items()}
    save_file(tensors, path, {"weights": weights_name})
    return path


def _path(weights_hash: str, folder: Path) -> Path:
    return folder / f"{weights_hash}.safetensors"
