"""Reading the features and tags of a table's pictures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from models.pictures.bank import ImageBank
from models.pictures.new import NewPictures
from models.pictures.recipes import require_same_recipe
from models.pictures.source import PictureSource
from models.pictures.store import OptionalStore
from pipeline.networks.spec import map_and_mean
from stores import Tag, manifest, removals
from stores.errors import InputError, Pool5Error
from stores.manifest import Recipe
from stores.tables import Table, pictures

Cells = Sequence[str | None]  # a table's `image_hashes`: each row's content hashes, joined by |


class PictureReader:
    """Gives a model its rows' features and tags. A removed picture counts as no picture."""

    def __init__(self, store: OptionalStore, device: torch.device, run_recipes: Mapping[str, Recipe] | None) -> None:
        """`run_recipes` are those that a trained run saved. Training passes None."""
        self.store = store
        self.device = device
        self.training_cells: Cells = []  # of the whole table, within `training_on`
        self._run_recipes = run_recipes
        self._new: list[NewPictures] = []  # one for each `including` block that is open
        self._pooled_cache: dict[str, dict[str | None, np.ndarray]] | None = None  # by feature set and cell

    @cached_property
    def recipes(self) -> Mapping[str, Recipe]:
        """The feature sets that may be read: a trained run's own, or in training all that the store has."""
        if self._run_recipes is not None:
            return self._run_recipes
        return dict(self.store.opened.recipes) if self.store.exists else {}

    def bank(self, name: str, rows: Table | Cells) -> ImageBank:
        """The features of each row's picture, to gather batches from. A row with several pictures has their mean."""
        cells = rows.image_hashes if isinstance(rows, Table) else rows
        source = self._source(name, cells)

        def select(removed: frozenset[str]) -> ImageBank:
            kept = [pictures.without(cell, removed) for cell in cells]
            return ImageBank(source, name, kept, self.device)

        return removals.retrying(self.store.path, select)

    def pooled(self, name: str, table: Table) -> np.ndarray:
        """(rows, channels): the mean over the regions of each row's picture, and zeros where it has none."""
        cells = table.image_hashes
        if self._pooled_cache is None:
            return self._read_pooled(name, cells)
        cache = self._pooled_cache.setdefault(name, {})
        missing = [cell for cell in dict.fromkeys(cells) if cell not in cache]
        if missing:
            cache.update(zip(missing, self._read_pooled(name, missing), strict=True))
        return np.stack([cache[cell] for cell in cells])

    def regions(self, name: str, table: Table) -> np.ndarray | None:
        """(rows, regions, channels), to explain a few predictions. None unless the set has a map of each picture."""
        is_map = name in self.recipes and len(self.recipes[name]["shape"]) > 1
        if not is_map or not self.is_complete(name, table.image_hashes):
            return None
        bank = self.bank(name, table)
        return bank.gather(bank.rows).flatten(1, -2).float().cpu().numpy()

    def tags(self, table: Table) -> list[list[Tag]]:
        """Each row's tags, best first. A row without a picture has none."""
        source = self._source(manifest.DEFAULT_TAGS, table.image_hashes)

        def read(removed: frozenset[str]) -> list[list[Tag]]:
            return source.tags(table.without_pictures(removed).image_hashes)

        return removals.retrying(self.store.path, read)

    def width(self, name: str) -> int:
        """The number of channels in a feature set."""
        recipe = self._source(self._set_to_pool(name, []), []).recipe
        if "shape" not in recipe:
            raise InputError(f"{name} holds tags, not arrays. Name a set such as resnet50 or siglip.")
        return recipe["shape"][-1]

    def is_complete(self, name: str, cells: Cells) -> bool:
        """Whether the store's set has every one of these pictures that must come from the store."""
        needed = set(self._from_store(cells)) - self.store.removed()
        return bool(self.store.has_features(name, list(needed)).all())

    def recipes_of(self, names: Iterable[str]) -> dict[str, Recipe]:
        """The recipes that a run must save if its model reads these sets."""
        names = list(names)
        if manifest.DEFAULT_TAGS in names and manifest.EMBEDDING in self.recipes:
            names.append(manifest.EMBEDDING)  # the tags of new pictures must come from the same weights
        known = [name if name in self.recipes else self._set_to_pool(name, []) for name in names]
        return {name: self.recipes[name] for name in known}

    @contextmanager
    def including(self, new: NewPictures) -> Iterator[None]:
        """Within the block, these pictures can be read like those of the store."""
        self._new.append(new)
        try:
            yield
        finally:
            self._new.remove(new)

    @contextmanager
    def training_on(self, table: Table) -> Iterator[None]:
        """Within the block, a run's folds and refit all choose their sets for this table, and pool a picture once."""
        self.training_cells = table.image_hashes
        self._pooled_cache = {}
        try:
            yield
        finally:
            self.training_cells = []
            self._pooled_cache = None

    def _read_pooled(self, name: str, cells: Cells) -> np.ndarray:
        return self.bank(self._set_to_pool(name, cells), cells).pooled()

    def _set_to_pool(self, name: str, cells: Cells) -> str:
        """A map and its mean pool to the same values, so either will do. The mean is less to read."""
        map_name, mean_name = map_and_mean(name)
        if not self._from_store(cells):
            available = [other for other in (mean_name, map_name) if other in self.recipes]
        else:
            available = [other for other in (mean_name, map_name) if self.store.has_set(other)]
        if len(available) == 2 and not self.is_complete(mean_name, cells):
            return map_name
        return available[0] if available else name

    def _from_store(self, cells: Cells) -> list[str]:
        """The content hashes in these cells that are not among the new pictures."""
        contents = pictures.distinct(cells)
        for new in list(self._new):  # a copy, as another thread's call may end meanwhile
            contents = [content for content in contents if content not in new]
        return contents

    def _source(self, name: str, cells: Cells) -> PictureSource:
        """The store is opened only if some picture must come from it."""
        if name in self.recipes and not self._from_store(cells):
            return PictureSource(None, self.recipes[name], list(self._new))
        if self._run_recipes is not None and self.recipes.keys().isdisjoint(map_and_mean(name)):
            raise Pool5Error(f"The model reads {name}, which its `feature_sets` did not list. Add it, and train again.")
        store = self.store.opened
        require_same_recipe(store, name, self.recipes)
        return PictureSource(store, store.recipes[name], list(self._new))
