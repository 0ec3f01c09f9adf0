"""What a model draws on besides its table: the device, the store and pretrained text encoders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.devices import autocast, choose_device
from models.pictures.new import NewPictures
from models.pictures.source import PictureSource
from models.text.encoder import SentenceEncoder, sentence_encoder
from models.training.loader import ImageBank
from pipeline.networks.spec import MEAN, TIMM, network_of
from stores import FeatureStore, Tag, manifest, removals
from stores.errors import InputError
from stores.tables import Table, pictures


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
        self._new: list[NewPictures] = []  # of the calls in progress

    @cached_property
    def store(self) -> FeatureStore:
        return FeatureStore(self.store_path)

    @property
    def has_store(self) -> bool:
        return (self.store_path / manifest.FILE).exists()

    def has(self, name: str) -> bool:
        """Whether there is a store with this feature set."""
        return self.has_store and name in self.store.recipes

    def removed(self) -> frozenset[str]:
        """The contents that were erased on request. There are none without a store."""
        return removals.read(self.store_path) if self.has_store else frozenset()

    @contextmanager
    def including(self, new: NewPictures) -> Iterator[None]:
        """Within the block, these pictures are read as the store's are."""
        self._new.append(new)
        try:
            yield
        finally:
            self._new.remove(new)

    def images(self, name: str, rows: Table | Sequence[str | None]) -> ImageBank:
        """The features of a table's pictures, or of these `image_hashes`. A row with several has their mean."""
        hashes = rows.image_hashes if isinstance(rows, Table) else rows
        source = self._source(name, hashes)

        def select(removed: frozenset[str]) -> ImageBank:  # a picture can be erased during a run, or after it
            return ImageBank(source, name, [pictures.without(value, removed) for value in hashes], self.device)

        return removals.despite(self.store_path, select)

    def picture_sets(self, preferred: Sequence[str], table: Table, or_own: bool = False) -> list[str]:
        """Those of these sets that the store has, as a map or pooled, and with `or_own` the user's own backbones.

        Sets that lack some of the table's pictures are given only if all do, so that reading one names the remedy.
        """
        if not self.has_store:
            return []
        own = [name for name, recipe in self.store.recipes.items() if or_own and TIMM in recipe]
        networks = dict.fromkeys(name.removesuffix(MEAN) for name in (*preferred, *own))
        stored = [[*filter(self.has, (network, network + MEAN))] for network in networks]
        complete = [[name for name in names if self._has_all(name, table.image_hashes)] for names in stored]
        return [names[0] for names in (complete if any(complete) else stored) if names]

    def width(self, name: str) -> int:
        """The channels of a feature set."""
        name = self._best_to_pool(name, [])
        return self._source(name, []).recipe["shape"][-1]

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
        recorded = [other for other in (maps + MEAN, maps) if other in self.recipes]
        if recorded and not self._stored(hashes):
            return recorded[0]
        if not self.has(maps) or not self.has(maps + MEAN):
            return next(filter(self.has, (maps, maps + MEAN)), name)
        return maps + MEAN if self._has_all(maps + MEAN, hashes) else maps

    def _has_all(self, name: str, hashes: Sequence[str | None]) -> bool:
        wanted = set(self._stored(hashes)) - self.removed()
        return bool(self.store.feature_set(name).has(list(wanted)).all())

    def tags(self, table: Table) -> list[list[Tag]]:
        """Each row's tags, best first; none for a row whose picture is absent or removed."""
        is_first_use = manifest.DEFAULT_TAGS not in self.recipes
        source = self._source(manifest.DEFAULT_TAGS, table.image_hashes)
        if is_first_use and self.has(manifest.EMBEDDING):
            self._use(manifest.EMBEDDING)  # the tags of new pictures must come from the same weights
        return removals.despite(self.store_path, lambda gone: source.tags(table.without_pictures(gone).image_hashes))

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

    def _stored(self, hashes: Sequence[str | None]) -> list[str]:
        """The contents among these that only the store can give."""
        contents = pictures.distinct(hashes)
        for new in list(self._new):
            contents = [value for value in contents if value not in new]
        return contents

    def _source(self, name: str, hashes: Sequence[str | None]) -> PictureSource:
        """A trained run opens the store only for pictures that must come from it."""
        if name in self.recipes and not self._stored(hashes):
            return PictureSource(None, self.recipes[name], list(self._new))
        self._use(name)
        return PictureSource(self.store, self.recipes[name], list(self._new))

    def _use(self, name: str) -> None:
        """Record a feature set's recipe, and hold it to those on record for the set and for its map or its mean."""
        self.store.feature_set(name)  # names the remedy if there is none
        recipe, maps = self.store.recipes[name], name.removesuffix(MEAN)
        for other in filter(self.recipes.__contains__, (maps, maps + MEAN)):
            recorded, found = network_of(self.recipes[other]), network_of(recipe)
            if other == name:
                recorded["dtype"], found["dtype"] = self.recipes[name].get("dtype"), recipe.get("dtype")
            for field in manifest.differences(recorded, found):
                raise InputError(
                    f"The run was trained on {other} features with {field} = {recorded.get(field)!r}, and "
                    f"{self.store_path} has {found.get(field)!r}. Use a store made with the run's recipe, "
                    "or train again."
                )
        self.recipes.setdefault(name, recipe)
