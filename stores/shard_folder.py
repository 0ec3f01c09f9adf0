"""Keeping a feature set's index in step with its folder, which alone says what shards there are.

Shards are written into the folder itself. Once it is full, the store's writer moves new ones into numbered subfolders.
"""

import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stores import files
from stores.errors import DamagedStore
from stores.files import make_folder, names_in, sync, version_of
from stores.index import Index, NewFile
from stores.keys import packed
from stores.shards import ArrayShard
from stores.tags import TagShard

SUBFOLDER = re.compile(r"[0-9]{4}")
TOP = ""
CLOCK_TICK_NS = 2_000_000_000  # a folder that changed this lately can change again and keep its version


class ShardFolder:
    """A feature set's folder and its subfolders. A shard's name is its path from the top."""

    def __init__(self, path: Path, shard_type: type[ArrayShard] | type[TagShard]) -> None:
        self.path, self._shard_type = path, shard_type
        self.damage: dict[str, DamagedStore] = {}  # by name, the shards that could not be indexed

    def names(self) -> list[str]:
        """Every shard, by a fresh listing."""
        folders = [TOP, *names_in(self.path, SUBFOLDER)]
        return [name for folder in folders for name in self._list(folder)]

    def _list(self, folder: str) -> list[str]:
        names = names_in(self.path / folder, self._shard_type.suffix)
        return [f"{folder}/{name}" for name in names] if folder else names

    def follow(self, index: Index, may_save: bool = False) -> Index:
        """The index with the shards that are there now.

        A writer adds a merged shard before it deletes the parts, so a listing that met the deletion may have missed
        the addition. The folders are looked at until no shard goes.
        """
        while True:
            before = index.files
            index, has_lost_one = self._follow_once(index, may_save)
            if not has_lost_one and (before is index.files or set(before) <= set(index.files)):
                return index

    def _follow_once(self, index: Index, may_save: bool) -> tuple[Index, bool]:
        versions, listings = self._changed_folders(index)
        listed = {name for names in listings.values() for name in names}
        gone = [name for name in index.files if name not in listed and _folder_of(name) in listings] if listings else []
        new = [name for names in listings.values() for name in names if name not in index.files]
        damage: dict[str, DamagedStore] = {}
        vanished: list[str] = []
        index = index.without(gone).with_files(self._opened(new, damage, vanished), may_save)
        for name in [*damage, *vanished]:  # so that they are tried again
            versions[_folder_of(name)] = None
        self.damage = damage
        return index.with_notes(versions), bool(vanished)

    def _changed_folders(self, index: Index) -> tuple[dict[str, object], dict[str, list[str]]]:
        """The version of each folder, and a listing of those whose version is not the one that the index noted."""
        versions: dict[str, object] = {}
        listings = {}
        pending = [TOP]
        while pending:
            folder = pending.pop()
            now = time.time_ns()
            version = version_of(self.path / folder)
            if version is None or version != index.notes.get(folder):
                listings[folder] = self._list(folder)
            if version is not None:
                versions[folder] = version if now - version[-1] > CLOCK_TICK_NS else None
            if folder == TOP:
                pending += index.notes.keys() - {TOP}
                if TOP in listings:
                    found = {*names_in(self.path, SUBFOLDER), *map(_folder_of, index.files)}
                    pending += found - {TOP, *pending}
        return versions, listings

    def _opened(self, names: list[str], damage: dict[str, DamagedStore], vanished: list[str]) -> Iterator[NewFile]:
        for name in names:
            try:
                shard = self._shard_type(self.path / name)
                yield NewFile(name, shard.size, packed(shard.keys), np.arange(len(shard.keys)))
            except DamagedStore as error:
                damage[name] = error
            except FileNotFoundError:
                if (self.path / name).is_symlink():  # a dead link would otherwise be tried for ever
                    raise
                vanished.append(name)

    def spread(self, index: Index) -> Index:
        """Move the newest shards out of a full top folder, and keep one there. The caller holds the store's lock."""
        counts = Counter(map(_folder_of, index.files))
        if index.files and not counts[TOP]:  # `glob("vgg16/*.h5")` must find a shard
            name = next(iter(index.files))
            return self._move(index, {name: name.rpartition("/")[2]})
        moves = {}
        number = 1
        extra = [name for name in index.files if "/" not in name][files.FOLDER_FILES :]
        for name in extra:
            while counts[folder := f"{number:04d}"] >= files.FOLDER_FILES:
                number += 1
            counts[folder] += 1
            moves[name] = f"{folder}/{name}"
        return self._move(index, moves)

    def _move(self, index: Index, moves: dict[str, str]) -> Index:
        folders = {(self.path / name).parent for name in moves.values()}
        for folder in folders:
            make_folder(folder)
        for old, new in moves.items():
            (self.path / old).replace(self.path / new)
        for folder in folders:
            sync(folder)
        return index.renamed(moves).with_notes({}) if moves else index


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]
