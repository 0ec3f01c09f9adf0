"""One row of features for each table row, whether its pictures are stored or new, and one or several."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from models.pictures.new import NewPictures
from stores import FeatureStore, Tag
from stores.manifest import Recipe
from stores.selection import Selection
from stores.tables import pictures


@dataclass
class PictureSource:
    """Where one feature set's rows come from. There is no store if no picture needs it."""

    store: FeatureStore | None
    recipe: Recipe
    new: list[NewPictures]

    def select(self, name: str, hashes: list[str]) -> "Selection | MeanSelection":
        """As the store's `select`, but for a table's `image_hashes`."""
        new, stored = self._new_and_stored(hashes)
        selection = self.store.select(name, stored) if self.store else None
        if selection is not None and stored == hashes:
            return selection
        rows = {content: holder.features(name, content) for content, holder in new.items()}
        numbers = {content: number for number, content in enumerate(stored)}
        return MeanSelection(hashes, tuple(self.recipe["shape"]), rows, selection, numbers)

    def tags(self, hashes: Sequence[str | None]) -> list[list[Tag]]:
        new, stored = self._new_and_stored(hashes)
        tags = {content: holder.tags(content) for content, holder in new.items()}
        if self.store:
            tags.update(zip(stored, self.store.tags(stored), strict=True))
        return [_best_tags([tags[content] for content in pictures.split(joined)]) for joined in hashes]

    def _new_and_stored(self, hashes: Sequence[str | None]) -> tuple[dict[str, NewPictures], list[str]]:
        """The new contents, each with the NewPictures that has it, and the contents that must come from the store."""
        contents = pictures.distinct(hashes)
        new = {content: holder for holder in self.new for content in contents if content in holder}
        return new, [content for content in contents if content not in new]


@dataclass
class MeanSelection:
    """Stands in for a Selection. Each row is the mean of its pictures' features, region by region."""

    hashes: list[str]
    shape: tuple[int, ...]
    new: dict[str, np.ndarray]  # by content
    stored: Selection | None
    numbers: dict[str, int]  # of the contents in `stored`
    scales = None  # the rows are float16, whatever the store keeps

    def __len__(self) -> int:
        return len(self.hashes)

    def gather(self, indices: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(indices), *self.shape), np.float16) if out is None else out
        rows = [pictures.split(self.hashes[index]) for index in indices]
        stored = self._read([content for content in dict.fromkeys(chain(*rows)) if content in self.numbers])
        for position, contents in enumerate(rows):
            features = [stored[content] if content in stored else self.new[content] for content in contents]
            if len(features) == 1:
                out[position] = features[0]
            else:
                out[position] = sum(part.astype(np.float32) for part in features) / len(features)
        return out

    def _read(self, contents: list[str]) -> dict[str, np.ndarray]:
        if self.stored is None:
            return {}
        numbers = np.array([self.numbers[content] for content in contents], np.int64)
        values = self.stored.gather(numbers)
        if self.stored.scales is not None:
            values = values * self.stored.scales[numbers, None, None, None]
        return dict(zip(contents, values, strict=True))


def _best_tags(of_pictures: list[list[Tag]]) -> list[Tag]:
    """Each label at its highest score, best first, and as many as one picture has."""
    if len(of_pictures) == 1:
        return of_pictures[0]
    best: dict[str, Tag] = {}
    for tag in sorted(chain(*of_pictures), key=lambda tag: (-tag.score, tag.label)):
        best.setdefault(tag.label, tag)
    return list(best.values())[: max(map(len, of_pictures), default=0)]
