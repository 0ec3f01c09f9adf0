"""Tiny timm models with random weights, saved as a user's fine-tuning would save them."""

import json
from pathlib import Path

import numpy as np
import timm
import torch

from benchmarks.reference import TimmReference

SIDE = 64


def save_model(folder, architecture="test_convnext", seed=0, **arguments):
    torch.manual_seed(seed)
    if "vit" in architecture:
        arguments = {"img_size": SIDE, "depth": 1} | arguments
    model = timm.create_model(architecture, num_classes=7, **arguments)
    Path(folder).mkdir(parents=True, exist_ok=True)
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    edit_config(
        folder, lambda config: config["pretrained_cfg"].update(input_size=[3, SIDE, SIDE], mean=[0.2, 0.5, 0.7])
    )
    return Path(folder)


def edit_config(folder, change):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


def assert_matches_timm(found, folder, paths, as_map=False):
    expected = TimmReference(f"local-dir:{folder}", as_map).of_files(paths)
    assert found.shape == expected.shape and found.dtype == np.float16
    assert np.linalg.norm(found - expected) < 0.045 * np.linalg.norm(expected)  # a cosine of 0.999
