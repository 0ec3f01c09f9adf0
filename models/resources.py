"""What a model is given besides its table and its settings."""

from collections.abc import Mapping
from pathlib import Path

import torch

from models.devices import prepare_device
from models.pictures.reader import PictureReader
from models.pictures.store import OptionalStore
from models.text.encoder import TextEncoders
from stores.manifest import Recipe


class Resources:
    """The device, the reader of pictures and the text encoders that one run works with.

    A trained run passes the `recipes` and `encoder_hashes` that it saved, and anything that differs is then refused.
    """

    def __init__(
        self,
        store: Path | str = "store",
        device: str | torch.device | None = None,
        weights: Path | str | None = None,
        progress: bool = False,
        *,
        recipes: Mapping[str, Recipe] | None = None,
        encoder_hashes: Mapping[str, str] | None = None,
    ) -> None:
        self.device = prepare_device(device)
        self.weights = Path(weights) if weights else None  # the --weights folder
        self.progress = progress
        self.store = OptionalStore(store)
        self.pictures = PictureReader(self.store, self.device, recipes)
        self.encoders = TextEncoders(self.weights, self.device, progress, encoder_hashes)
