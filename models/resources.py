"""What a model draws on besides its table: the device, the store and pretrained text encoders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.devices import autocast, choose_device
from models.text.encoder import SentenceEncoder, sentence_encoder
from models.training.loader import ImageBank
from stores import FeatureStore, Tag, manifest, removals
from stores.errors import InputError
from stores.tables import Table


class Resources:
    def __init__(
        self,
        store: Path | str = "store",
        device: str | torch.device | None = None,
        weights: Path | str | None = None,
        progress: bool = False,
    ) -> None:
        self.store_path = manifest.locate(store)
        self.device = choose_device(device)
        self.weights = Path(weights) if weights else None
        self.progress = progress
        self.recipes: dict[str, Any] = {}  # of the feature sets used, saved with the run
        self.encoders: dict[str, str] = {}  # likewise, the hash of each text encoder
        self._pooled: dict[str, dict[str | None, np.ndarray]] | None = None  # by feature set and picture

    @cached_property
    def store(self) -> FeatureStore:
        return FeatureStore(self.store_path)

    def has(self, name: str) -> bool:
        """Whether there is a store with this feature set."""
        return (self.store_path / manifest.FILE).exists() and name in self.store.recipes

    def images(self, name: str, pictures: Table | Sequence[str | None]) -> ImageBank:
        """The features of a table's pictures, or of these content hashes."""
        self._use(name)
        hashes = pictures.image_hashes if isinstance(pictures, Table) else pictures

        def select(removed: frozenset[str]) -> ImageBank:  # a picture can be erased during a run, or after it
            return ImageBank(self.store, name, [None if value in removed else value for value in hashes], self.device)

        return removals.despite(self.store_path, select)

    def width(self, name: str) -> int:
        """The channels of a feature set."""
        self._use(name)
        return self.store.arrays(name).shape[-1]

    def pooled(self, name: str, table: Table) -> np.ndarray:
        """(rows, channels): the mean over the regions of each row's picture, and zeros where it has none."""
        if self._pooled is None:
            return self.images(name, table).pooled()
        known = self._pooled.setdefault(name, {})
        if new := [value for value in dict.fromkeys(table.image_hashes) if value not in known]:
            known.update(zip(new, self.images(name, new).pooled(), strict=True))
        return np.stack([known[value] for value in table.image_hashes])

    def tags(self, table: Table) -> list[list[Tag]]:
        """Each row's tags, best first; none for a row whose picture is absent or removed."""
        self._use("tags")

        def read(removed: frozenset[str]) -> dict[str, list[Tag]]:
            hashes = [value for value in dict.fromkeys(table.image_hashes) if value and value not in removed]
            return dict(zip(hashes, self.store.tags(hashes), strict=True))

        tags = removals.despite(self.store_path, read)
        return [tags.get(value, []) if value else [] for value in table.image_hashes]

    def encoder(self, name: str) -> SentenceEncoder:
        """A frozen text encoder, by its name on the hub or its folder. It is held to the hash on record."""
        encoder = sentence_encoder(name, self.weights, self.device)
        if self.encoders.setdefault(name, encoder.digest) != encoder.digest:
            raise InputError(
                f"The files of the text encoder in {encoder.folder} are not those that the run was trained with. "
                "Restore them, or train again."
            )
        encoder.progress, encoder.memo.bounded = self.progress, self._pooled is None
        return encoder

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Keep every pooled picture and text embedding, as training reads the same rows in each fold and the refit."""
        self._pooled = {}
        try:
            yield
        finally:
            self._pooled = None

    @contextmanager
    def inference(self, precision: str) -> Iterator[None]:
        with torch.no_grad(), autocast(self.device, precision):
            yield

    def _use(self, name: str) -> None:
        """Record a feature set's recipe, or hold it to the one on record."""
        self.store.feature_set(name)  # names the remedy if there is none
        recipe = self.store.recipes[name]
        recorded = self.recipes.setdefault(name, recipe)
        for field in recorded | recipe:
            if recorded.get(field) != recipe.get(field):
                raise InputError(
                    f"The run was trained on {name} features with {field} = {recorded.get(field)!r}, and "
                    f"{self.store_path} has {recipe.get(field)!r}. Use a store made with the run's recipe, "
                    "or train again."
                )
