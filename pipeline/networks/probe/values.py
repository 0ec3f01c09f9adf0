"""The float32 features of the start-up check's pictures. `python -m pipeline.networks.probe.values` stores them."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from pipeline.decoding import pillow
from pipeline.decoding.screen import screen
from pipeline.networks.backbone import Backbone
from pipeline.networks.ops.plain import Ops
from pipeline.networks.probe import pictures
from pipeline.specs import SPECS, Spec
from stores import hub
from stores.files import StrPath

FILE = Path(__file__).with_name("values.safetensors")
SKETCH_LENGTH = 256


def flat_rows(features: np.ndarray) -> np.ndarray:
    return features.reshape(len(features), -1).astype(np.float32)


def sketch(features: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """Each row folded into a few numbers with random signs, which keeps lengths and distances to about 5%."""
    rows = flat_rows(features)
    if scales is not None:
        rows *= scales[:, None]
    signs = np.random.RandomState(0).choice([-1, 1], rows.shape[1]).astype(np.float32)
    padding = -rows.shape[1] % SKETCH_LENGTH
    padded = np.pad(rows * signs, ((0, 0), (0, padding)))
    return padded.reshape(len(rows), -1, SKETCH_LENGTH).sum(1)


def expected(backbone: Backbone, weights: StrPath | None) -> np.ndarray:
    """The stored sketches. For weights that have none, plain torch works them out on the CPU."""
    stored = safetensors.numpy.load_file(FILE)
    if _key(backbone) in stored:
        return stored[_key(backbone)]
    return _compute(_plain(backbone.spec, weights))


@functools.lru_cache(maxsize=8)  # asked for once by each variant that is tried
def of_timm_model(spec: Spec, weights: str | None) -> np.ndarray:
    """Whole rows, from timm's own float32 model on the CPU. `spec` has the hash of the weights."""
    return _features(_plain(spec, weights), pictures.for_timm_models())


def _key(backbone: Backbone) -> str:
    return backbone.weights_hash + ("-flip" if backbone.spec.flip else "")


def _plain(spec: Spec, weights: StrPath | None) -> Backbone:
    return Backbone(replace(spec, dtype="float16"), Ops(torch.device("cpu"), torch.float32), weights, batch=2)


def _compute(backbone: Backbone) -> np.ndarray:
    return sketch(_features(backbone, pictures.for_networks()))


def _features(backbone: Backbone, files: list[bytes]) -> np.ndarray:
    squares = [pillow.resized(data, screen(data), [backbone.spec.side])[0] for data in files]
    (features,) = backbone(torch.from_numpy(np.stack(squares)))
    return features.numpy()


def is_pinned(spec: Spec) -> bool:
    """Whether its weights come from one fixed commit, so that their values can be stored."""
    return spec.repo in hub.PINNED and hub.PINNED[spec.repo].revision != "main"


def main() -> None:
    backbones = (_plain(spec, None) for spec in SPECS.values() if is_pinned(spec))
    safetensors.numpy.save_file({_key(backbone): _compute(backbone) for backbone in backbones}, FILE)


if __name__ == "__main__":
    main()
