"""A network's published tensors, and the hash of those that it uses."""

from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from stores.errors import InputError


class Weights:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = safe_open(path, "pt")
        except SafetensorError as error:
            raise InputError(
                f"{path} is not a whole safetensors file ({error}). Delete it and download it again."
            ) from None
        self.names = set(self._file.keys())
        self._hashes: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.names:
            raise InputError(f"{self.path} has no tensor {name}, so it holds another network. Run `pool5 download`.")
        tensor = self._file.get_tensor(name).float()
        if name not in self._hashes:
            self._hashes[name] = xxhash.xxh3_128_hexdigest(tensor.numpy().data)
        return tensor

    def count(self, pattern: str) -> int:
        """How many of pattern.format(0), pattern.format(1), ... exist; at least 1, so that a wrong file fails."""
        return next(number for number in range(1, len(self.names) + 2) if pattern.format(number) not in self.names)

    def hash(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._hashes.items())).encode())
