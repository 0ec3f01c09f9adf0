"""Bind a table for a trained run. A picture that the store lacks is read from its cell or its file, and embedded."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from models.pictures.new import NewPictures
from models.resources import Resources
from pipeline.embed import Picture, UnusableImage, content_of, embed
from pipeline.networks.spec import map_and_mean
from stores import FeatureStore, catalog
from stores.catalog.reader import Match
from stores.errors import InputError
from stores.files import StrPath
from stores.manifest import Recipe
from stores.names import listed, unescape
from stores.references import location
from stores.tables import Table, pictures
from stores.tables.binding import Binder, Contents, FirstRows, with_slashes

PICTURES_AT_ONCE = 64
NUMBER = re.compile(r"\d+")


@dataclass
class GivenPicture:
    """A picture that a row holds itself, or names as a file on disk."""

    picture: Picture
    name: str  # for messages, with its row
    is_set_aside: bool = False  # by `extract`, so it is masked as in training


@dataclass
class NewPictureBinder(Binder):
    """Binds a reference to a file on disk if there is one, and otherwise to a picture in the store.

    Files are looked for under --images-root if that is given, and otherwise in `folders`.
    """

    resources: Resources
    recipes: dict[str, Recipe]  # the run's
    vocabularies: Path  # the folder with its tag vocabulary
    folders: list[Path]
    _given: dict[str, GivenPicture] = field(default_factory=dict, init=False)  # by content

    @cached_property
    def store(self) -> FeatureStore | None:
        return self.resources.store.opened if self.resources.store.exists else None

    def bind_and_embed(self, table: Table) -> tuple[Table, NewPictures]:
        """The bound table, and the features of those of its pictures that the store cannot give."""
        table = self.bind(table).without_pictures(self.resources.store.removed())
        given = [content for content in pictures.distinct(table.image_hashes) if content in self._given]
        to_embed = list(compress(given, ~self._in_store(given)))
        new = NewPictures(capacity=len(to_embed))
        for start in range(0, len(to_embed), PICTURES_AT_ONCE):
            self._embed(to_embed[start : start + PICTURES_AT_ONCE], new)
        unusable = {content for content in to_embed if content not in new}
        return table.without_pictures(unusable), new

    def contents(self, table: Table, references: FirstRows) -> Contents:
        files = {name: self._files(name) for name in references if name not in table.attached}
        on_disk = {name: references[name] for name in files if files[name]}
        others = {name: references[name] for name in files if not files[name]}
        # If --images-root is a folder that the store does not know, no reference can mean a stored picture.
        is_own_folder = self.root is not None and os.path.isdir(os.path.expanduser(self.root)) and not self.has_root
        contents = {} if is_own_folder else super().contents(table, others)
        matches = self.matches(table, on_disk) if self.has_root else {}
        if self.root is None:
            _refuse_siblings(table, {name: others[name] for name in contents}, on_disk.keys() - matches.keys())
        for name, row in references.items():
            where = f"{table.places[row]}: the picture"
            if name in table.attached:
                contents[name] = self._content(GivenPicture(table.attached[name], where))
            elif name in on_disk:
                contents[name] = self._file_content(files[name], matches.get(name, []), f"{where} {name!r}")
        return contents

    def why_missing(self) -> str:
        folders = " or ".join(map(str, self._folders))
        return f"is no file in {folders}, and {super().why_missing()}"

    def remedy(self) -> str:
        return "Give their folder as --images-root, name a --store that `pool5 extract` has put them in"

    @cached_property
    def _folders(self) -> list[Path]:
        folders = self.folders if self.root is None else [self.root]
        return list(dict.fromkeys(Path(unescape(location(folder))) for folder in folders))

    def _files(self, reference: str) -> list[Path]:
        path = os.path.expanduser(unescape(with_slashes(reference)))
        candidates = dict.fromkeys(folder / path for folder in self._folders)
        return [file for file in candidates if os.path.isfile(file)]

    def _file_content(self, files: list[Path], matches: list[Match], name: str) -> str | None:
        """The file's content hash as it is now. Another picture of that name, on disk or in the store, is an error."""
        same_files = [match for match in matches if any(_is_same_file(unescape(match.path), file) for file in files)]
        is_set_aside = bool(matches) and matches[0].status != catalog.STORED
        contents = {str(file): self._content(GivenPicture(file, name, is_set_aside)) for file in files}
        contents |= {match.path: match.content_hash for match in matches if match not in same_files}
        if len(set(contents.values())) > 1:
            raise InputError(
                f"{name} matches different images. Give its full path, or --images-root:{listed([*contents])}"
            )
        return contents[str(files[0])]

    def _content(self, given: GivenPicture) -> str | None:
        try:
            content = content_of(given.picture)
        except UnusableImage as error:
            self._refuse_unless_masked(given, error.reason)
            return None
        self._given.setdefault(content, given)
        return content

    def _in_store(self, contents: list[str]) -> np.ndarray:
        """For each content, whether the store has every set that the run reads, as a map or as its mean."""
        in_store = np.ones(len(contents), bool)
        if not contents:
            return in_store
        for name in self.recipes:
            map_name, mean_name = map_and_mean(name)
            has_map = self.resources.store.has_features(map_name, contents)
            has_mean = self.resources.store.has_features(mean_name, contents)
            in_store &= has_map | has_mean
        return in_store

    def _embed(self, contents: list[str], new: NewPictures) -> None:
        """Add these pictures' features to `new`, leaving out any unusable picture that may be masked."""
        usable = list(contents)
        while usable:
            try:
                features = embed(
                    [self._given[content].picture for content in usable],
                    device=self.resources.device.type,
                    weights=self.resources.weights,
                    recipes=self.recipes,
                    vocabularies=self.vocabularies,
                )
            except UnusableImage as error:
                unusable = usable.pop(error.index)
                self._refuse_unless_masked(self._given[unusable], error.reason)
            else:
                new.add(usable, features)
                return

    def _refuse_unless_masked(self, given: GivenPicture, reason: str) -> None:
        if self.missing_images == "error" and not given.is_set_aside:
            raise InputError(
                f"{given.name} cannot be used ({reason}). Replace it, or pass --missing-images mask to go without it."
            ) from None


def _refuse_siblings(table: Table, stored: FirstRows, new_files: set[str]) -> None:
    """Refuse a stored picture whose name differs from a new file's only in its numbers.

    If 0002.jpg is a new file, then 0001.jpg is most likely missing from the same crawl, and is not the store's.
    """
    numbered = {NUMBER.sub("0", name): name for name in sorted(new_files) if not os.path.isabs(name)}
    for name, row in stored.items():
        if sibling := numbered.get(NUMBER.sub("0", name)):
            raise InputError(
                f"{table.places[row]}: the picture {name!r} is no file, as {sibling!r} is, so the store's picture of "
                "that name may be another crawl's. Give --images-root the table's own folder, or write full paths."
            )


def _is_same_file(path: StrPath, other: Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(path, other)
    return False
