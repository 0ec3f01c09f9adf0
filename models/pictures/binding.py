"""Bind a table for a trained run. A picture that the store lacks is read from its cell or its file, and embedded."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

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
class Found:
    """A picture that was given itself, or as a file."""

    picture: Picture
    name: str  # for messages, with its row
    is_set_aside: bool = False  # by `extract`, so it is masked as in training


@dataclass
class NewPictureBinder(Binder):
    """A reference is looked for as a file first: under the root if there is one, else in `folders`."""

    resources: Resources
    recipes: dict[str, Recipe]  # the run's
    vocabularies: Path  # the folder with its tag vocabulary
    folders: list[Path]
    _found: dict[str, Found] = field(default_factory=dict, init=False)  # by content

    @cached_property
    def store(self) -> FeatureStore | None:
        return self.resources.store.opened if self.resources.store.exists else None

    def bind_and_embed(self, table: Table) -> tuple[Table, NewPictures]:
        table = self.bind(table).without_pictures(self.resources.store.removed())
        contents = [content for content in pictures.distinct(table.image_hashes) if content in self._found]
        lacking = [content for content, is_held in zip(contents, self._held(contents), strict=True) if not is_held]
        new = NewPictures()
        for start in range(0, len(lacking), PICTURES_AT_ONCE):
            if found := self._embed(some := lacking[start : start + PICTURES_AT_ONCE]):
                new.add(some, found, len(lacking))
        return table.without_pictures({content for content in lacking if content not in new}), new

    def contents(self, table: Table, references: FirstRows) -> Contents:
        files = {name: self._files(name) for name in references if name not in table.attached}
        on_disk = {name: references[name] for name in files if files[name]}
        others = {name: references[name] for name in files if not files[name]}
        is_own_folder = self.root is not None and os.path.isdir(os.path.expanduser(self.root)) and not self.has_root
        contents = {} if is_own_folder else super().contents(table, others)
        matches = self.matches(table, on_disk) if self.has_root else {}
        if self.root is None:
            _refuse_siblings(table, {name: others[name] for name in contents}, on_disk.keys() - matches.keys())
        for name, row in references.items():
            where = f"{table.places[row]}: the picture"
            if name in table.attached:
                contents[name] = self._content(Found(table.attached[name], where))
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
        return list(filter(os.path.isfile, dict.fromkeys(folder / path for folder in self._folders)))

    def _file_content(self, files: list[Path], matches: list[Match], name: str) -> str | None:
        """The file counts as it is now. Another picture of that name, on disk or in the store, is an error."""
        own = [match for match in matches if any(_is_same_file(unescape(match.path), file) for file in files)]
        is_set_aside = bool(matches) and matches[0].status != catalog.STORED
        contents = {str(file): self._content(Found(file, name, is_set_aside)) for file in files}
        contents |= {match.path: match.content_hash for match in matches if match not in own}
        if len(set(contents.values())) > 1:
            raise InputError(
                f"{name} matches different images. Give its full path, or --images-root:{listed([*contents])}"
            )
        return contents[str(files[0])]

    def _content(self, found: Found) -> str | None:
        try:
            content = content_of(found.picture)
        except UnusableImage as error:
            self._refuse_unless_masked(found, error.reason)
            return None
        self._found.setdefault(content, found)
        return content

    def _held(self, contents: list[str]) -> np.ndarray:
        """Which of them the store has all the run's features of, as maps or pooled."""
        held = np.ones(len(contents), bool)
        for name in self.recipes if contents else ():
            as_map, as_mean = (self.resources.store.has_features(other, contents) for other in map_and_mean(name))
            held &= as_map | as_mean
        return held

    def _embed(self, contents: list[str]) -> dict[str, Any] | None:
        """Those that are masked are taken out of `contents`."""
        while contents:
            try:
                return embed(
                    [self._found[content].picture for content in contents],
                    device=self.resources.device.type,
                    weights=self.resources.weights,
                    recipes=self.recipes,
                    vocabularies=self.vocabularies,
                )
            except UnusableImage as error:
                self._refuse_unless_masked(self._found[contents.pop(error.index)], error.reason)
        return None

    def _refuse_unless_masked(self, found: Found, reason: str) -> None:
        if self.missing_images == "error" and not found.is_set_aside:
            raise InputError(
                f"{found.name} cannot be used ({reason}). Replace it, or pass --missing-images mask to go without it."
            ) from None


def _refuse_siblings(table: Table, stored: FirstRows, new_files: set[str]) -> None:
    """If 0002.jpg is a new file, 0001.jpg is one that is missing from the same crawl, and not the store's."""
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
