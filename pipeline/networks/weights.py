"""Reads a network's published tensors."""

from pathlib import Path

from torch import Tensor

from pipeline.networks.digest import open_tensors
from stores.errors import InputError


class Weights:
    """One safetensors file. Indexing gives a tensor in float32."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = open_tensors(path, "pt")
        self.names = set(self._file.keys())

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise InputError(f"{self.path} has no tensor {name}, so it holds another network. Run `pool5 download`.")
        return self._file.get_tensor(name).float()

    def weight_and_bias(self, layer: str) -> tuple[Tensor, Tensor]:
        return self[f"{layer}.weight"], self[f"{layer}.bias"]

    def as_stored(self) -> dict[str, Tensor]:
        """Every tensor, in the file's own types."""
        return {name: self._file.get_tensor(name) for name in sorted(self.names)}

    def count(self, pattern: str) -> int:
        """How many of pattern.format(0), pattern.format(1), ... exist; at least 1, so that a wrong file fails."""
        count = 1
        while pattern.format(count) in self.names:
            count += 1
        return count
