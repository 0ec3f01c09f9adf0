"""Keeps a feature set's index in step with its folder. The folder decides which shards exist.

Shards are written into the folder itself. Once it is full, the store's writer moves new ones into numbered subfolders.
"""

import posixpath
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
        self.path = path
        self._shard_type = shard_type
        self.damage: dict[str, DamagedStore] = {}  # by name, the shards that the last update could not index

    def names(self) -> list[str]:
        """The name of every shard, from a fresh listing."""
        folders = [TOP, *names_in(self.path, SUBFOLDER)]
        return [name for folder in folders for name in self._list(folder)]

    def _list(self, folder: str) -> list[str]:
        names = names_in(self.path / folder, self._shard_type.suffix)
        return names if folder == TOP else [f"{folder}/{name}" for name in names]

    def updated(self, index: Index, may_save: bool = False) -> Index:
        """The index with the shards that are there now.

        A writer adds a merged shard before it deletes the parts, so a listing that saw the deletion may have missed
        the addition. The folders are therefore listed again until no shard disappears.
        """
        while True:
            before = index.files
            index, has_vanished = self._update_once(index, may_save)
            has_all_as_before = before is index.files or set(before) <= set(index.files)
            if has_all_as_before and not has_vanished:
                return index

    def _update_once(self, index: Index, may_save: bool) -> tuple[Index, bool]:
        """Return the new index, and whether a listed shard was deleted before it could be opened."""
        versions, listings = self._list_changed_folders(index)
        listed = [name for names in listings.values() for name in names]
        if listings:
            unlisted = set(index.files).difference(listed)
            index = index.without([name for name in unlisted if _folder_of(name) in listings])
        new = [name for name in listed if name not in index.files]
        damage: dict[str, DamagedStore] = {}
        vanished: list[str] = []
        index = index.with_files(self._read_keys(new, damage, vanished), may_save)
        for name in [*damage, *vanished]:
            versions[_folder_of(name)] = None  # so that the folder is listed again next time
        self.damage = damage
        return index.with_folder_versions(versions), bool(vanished)

    def _list_changed_folders(self, index: Index) -> tuple[dict[str, object], dict[str, list[str]]]:
        """The version of each folder, and a listing of each one whose version is not the one in the index."""
        versions: dict[str, object] = {}
        listings: dict[str, list[str]] = {}

        def visit(folder: str) -> None:
            now = time.time_ns()
            version = version_of(self.path / folder)
            if version is None or version != index.folder_versions.get(folder):
                listings[folder] = self._list(folder)
            if version is not None:
                _inode, _size, changed_at = version
                versions[folder] = version if now - changed_at > CLOCK_TICK_NS else None

        visit(TOP)
        subfolders = set(index.folder_versions)
        if TOP in listings:
            subfolders.update(names_in(self.path, SUBFOLDER), map(_folder_of, index.files))
        for folder in sorted(subfolders - {TOP}):
            visit(folder)
        return versions, listings

    def _read_keys(self, names: list[str], damage: dict[str, DamagedStore], vanished: list[str]) -> Iterator[NewFile]:
        """Yield the index entries of these shards. Those that cannot be read are added to `damage` or `vanished`."""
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

    def rebalance(self, index: Index) -> Index:
        """Move the newest shards out of a full top folder, or one into an empty one. The caller holds the lock."""
        counts = Counter(map(_folder_of, index.files))
        if index.files and not counts[TOP]:  # `glob("vgg16/*.h5")` must find a shard
            oldest = index.files.names[0]
            return self._move(index, {oldest: posixpath.basename(oldest)})
        at_top = [name for name in index.files if "/" not in name]
        moves = {}
        number = 1
        for name in at_top[files.FOLDER_FILES :]:
            while counts[f"{number:04d}"] >= files.FOLDER_FILES:
                number += 1
            subfolder = f"{number:04d}"
            counts[subfolder] += 1
            moves[name] = f"{subfolder}/{name}"
        return self._move(index, moves) if moves else index

    def _move(self, index: Index, moves: dict[str, str]) -> Index:
        folders = {(self.path / name).parent for name in moves.values()}
        for folder in folders:
            make_folder(folder)
        for old, new in moves.items():
            (self.path / old).replace(self.path / new)
        for folder in folders:
            sync(folder)
        return index.renamed(moves).with_folder_versions({})


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]
