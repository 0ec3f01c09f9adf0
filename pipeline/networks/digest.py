"""The hash of a network's weights. It takes no torch, so that a run with nothing new can check it too."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from pipeline.networks.spec import TIMM, Spec
from stores.errors import InputError

_TENSOR = r"\.(weight|bias|running_mean|running_var)"
USED_TENSORS = {  # by architecture. A classifier or a text tower in the same file does not count.
    "vgg16": rf"features\.\d+{_TENSOR}",
    "resnet": rf"(conv1|bn1|layer[1-4]\..*){_TENSOR}",
    "inception": rf"(Conv2d|Mixed)_.*{_TENSOR}",
    "siglip": r"vision_model\..*(weight|bias|probe)",
    TIMM: r".*",
}


def open_tensors(path: Path, framework: str) -> Any:
    try:
        return safe_open(path, framework)
    except SafetensorError as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Delete it and download it again."
        ) from None


def version_of(path: Path) -> tuple[int, ...]:
    """It changes whenever the file does."""
    state = path.stat()
    return state.st_ino, state.st_size, state.st_ctime_ns


def weights_hash(spec: Spec, path: Path) -> str:
    """Other weights than those that `spec` is held to are refused."""
    found = _hash(path, version_of(path), USED_TENSORS[spec.architecture])
    if spec.weights_hash not in (None, found):
        raise InputError(
            f"{path} has weights_hash = {found!r}, and the features were made with {spec.weights_hash!r}. Features "
            "of two recipes cannot be mixed: use the same weights, or another name for the set, or another --store."
        )
    return found


@functools.lru_cache(maxsize=32)
def _hash(path: Path, version: tuple[int, ...], used: str) -> str:
    file = open_tensors(path, "numpy")
    names = sorted(filter(re.compile(used).fullmatch, file.keys()))
    hashes = [(name, xxhash.xxh3_128_hexdigest(_float32(path, file, name).ravel().data)) for name in names]
    return xxhash.xxh3_128_hexdigest(repr(hashes).encode())


def _float32(path: Path, file: Any, name: str) -> np.ndarray:
    if file.get_slice(name).get_dtype().startswith(("BF16", "F8")):  # numpy has no such types
        return open_tensors(path, "pt").get_tensor(name).float().numpy()
    return file.get_tensor(name).astype(np.float32, copy=False)
