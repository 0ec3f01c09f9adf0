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
from pipeline.networks.spec import MEAN, TIMM, network_of
from stores import FeatureStore, Tag, manifest, removals
from stores.errors import InputError
from stores.tables import Table


class Resources:
    """Opens each on first use, and records what a run must find again."""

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

    def picture_sets(self, preferred: Sequence[str], table: Table, or_own: bool = False) -> list[str]:
        """Those of these sets that the store has, as a map or pooled, and with `or_own` the user's own backbones.

        Sets that lack some of the table's pictures are given only if all do, so that reading one names the remedy.
        """
        if not (self.store_path / manifest.FILE).exists():
            return []
        own = [name for name, recipe in self.store.recipes.items() if or_own and TIMM in recipe]
        networks = dict.fromkeys(name.removesuffix(MEAN) for name in (*preferred, *own))
        stored = [[*filter(self.has, (network, network + MEAN))] for network in networks]
        complete = [[name for name in names if self._has_all(name, table.image_hashes)] for names in stored]
        return [names[0] for names in (complete if any(complete) else stored) if names]

    def width(self, name: str) -> int:
        """The channels of a feature set."""
        name = self._best_to_pool(name, [])
        self._use(name)
        return self.store.arrays(name).shape[-1]

    def pooled(self, name: str, table: Table) -> np.ndarray:
        """(rows, channels): the mean over the regions of each row's picture, and zeros where it has none."""
        if self._pooled is None:
            return self._read_pooled(name, table.image_hashes)
        known = self._pooled.setdefault(name, {})
        if new := [value for value in dict.fromkeys(table.image_hashes) if value not in known]:
            known.update(zip(new, self._read_pooled(name, new), strict=True))
        return np.stack([known[value] for value in table.image_hashes])

    def _read_pooled(self, name: str, hashes: Sequence[str | None]) -> np.ndarray:
        return self.images(self._best_to_pool(name, hashes), hashes).pooled()

    def _best_to_pool(self, name: str, hashes: Sequence[str | None]) -> str:
        """A map and its pooled set give the same means, so either will do. The pooled one is less to read."""
        maps = name.removesuffix(MEAN)
        if not self.has(maps) or not self.has(maps + MEAN):
            return next(filter(self.has, (maps, maps + MEAN)), name)
        return maps + MEAN if self._has_all(maps + MEAN, hashes) else maps

    def _has_all(self, name: str, hashes: Sequence[str | None]) -> bool:
        wanted = set(filter(None, hashes)) - removals.read(self.store_path)
        return bool(self.store.feature_set(name).has(list(wanted)).all())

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
        """Record a feature set's recipe, and hold it to those on record for the set and for its map or its mean."""
        self.store.feature_set(name)  # names the remedy if there is none
        recipe, maps = self.store.recipes[name], name.removesuffix(MEAN)
        for other in filter(self.recipes.__contains__, (maps, maps + MEAN)):
            recorded, found = network_of(self.recipes[other]), network_of(recipe)
            if other == name:
                recorded["dtype"], found["dtype"] = self.recipes[name].get("dtype"), recipe.get("dtype")
            for field in recorded | found:
                if recorded.get(field) != found.get(field):
                    raise InputError(
                        f"The run was trained on {other} features with {field} = {recorded.get(field)!r}, and "
                        f"{self.store_path} has {found.get(field)!r}. Use a store made with the run's recipe, "
                        "or train again."
                    )
        self.recipes.setdefault(name, recipe)
