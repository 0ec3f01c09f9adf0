"""Hashes a network's weights. It needs no torch, so that a run with nothing new can check them too."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from pipeline.networks.architectures import ARCHITECTURES
from pipeline.networks.spec import TIMM, Spec
from stores.errors import InputError


def open_tensors(path: Path, framework: str) -> Any:
    try:
        return safe_open(path, framework)
    except SafetensorError as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Delete it and download it again."
        ) from None


def version_of(path: Path) -> tuple[int, ...]:
    """Numbers that change whenever the file does, for use as a cache key."""
    state = path.stat()
    return state.st_ino, state.st_size, state.st_ctime_ns


def weights_hash(spec: Spec, path: Path) -> str:
    """The hash of the tensors that the network uses. If `spec` has a hash already, any other is refused."""
    pattern = ".*" if spec.architecture == TIMM else ARCHITECTURES[spec.architecture].tensors
    found = tensors_hash(path, pattern)
    if spec.weights_hash not in (None, found):
        raise InputError(
            f"{path} has weights_hash = {found!r}, and the features were made with {spec.weights_hash!r}. Features "
            "of two recipes cannot be mixed: use the same weights, or another name for the set, or another --store."
        )
    return found


def tensors_hash(path: Path, pattern: str) -> str:
    """The hash of those tensors in a file whose names match the pattern."""
    return _hash(path, version_of(path), pattern)


@functools.lru_cache(maxsize=32)
def _hash(path: Path, version: tuple[int, ...], pattern: str) -> str:
    file = open_tensors(path, "numpy")
    hashes = []
    for name in sorted(file.keys()):
        if re.fullmatch(pattern, name):
            values = _float32(path, file, name).ravel()
            hashes.append((name, xxhash.xxh3_128_hexdigest(values.data)))
    return xxhash.xxh3_128_hexdigest(repr(hashes).encode())


def _float32(path: Path, file: Any, name: str) -> np.ndarray:
    if file.get_slice(name).get_dtype().startswith(("BF16", "F8")):  # numpy has no such types
        return open_tensors(path, "pt").get_tensor(name).float().numpy()
    return file.get_tensor(name).astype(np.float32, copy=False)
