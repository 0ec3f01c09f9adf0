"""The folder damaged/, where `verify --repair` puts the files that it takes out of use, and erasing images there."""

import os
from collections.abc import Iterable
from pathlib import Path

from stores import removals
from stores.files import copy_file, sync
from stores.shard_folder import SUBFOLDER
from stores.shards import ArrayShard
from stores.tags import TagShard

FOLDER = "damaged"


def keep_copy(root: Path, path: Path) -> None:
    """Copy a file that is about to be replaced or deleted into damaged/. It is numbered if its name is taken."""
    target = root / FOLDER / path.relative_to(root)
    number = 0
    while target.exists():
        number += 1
        target = target.with_name(f"{path.name}.{number}")
    copy_file(path, target)


def move(root: Path, path: Path) -> None:
    keep_copy(root, path)  # a feature folder can be on another disk
    path.unlink()


def stray_shards(folder: Path, suffix: str) -> list[Path]:
    """Copies of shards in a feature folder that no reader opens, such as x.h5.bak and old/x.h5."""
    found = []
    for parent, _, names in os.walk(folder):
        inside = os.path.relpath(parent, folder)
        is_shard_folder = inside == "." or SUBFOLDER.fullmatch(inside)
        for name in names:
            looks_like_shard = suffix in name and not name.startswith(".")
            is_read = is_shard_folder and name.endswith(suffix)
            if looks_like_shard and not is_read:
                found.append(Path(parent, name))
    return sorted(found)


def shards(root: Path) -> list[Path]:
    """The files in damaged/ that can hold features or tags."""
    folders = [folder for folder in (root / FOLDER).glob("[!.]*") if folder.name not in ("catalog", "vocabularies")]
    return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())


def _is_tag_shard(path: Path) -> bool:
    return TagShard.suffix in path.name  # a copy can have more after its suffix


def holding(paths: Iterable[Path], removed: frozenset[str], or_unknown: bool) -> list[Path]:
    """The files that hold a removed picture and, with `or_unknown`, those whose keys are too damaged to tell."""

    def may_hold(path: Path) -> bool:
        keys = TagShard.salvage_keys(path) if _is_tag_shard(path) else ArrayShard.salvage_keys(path)
        if keys is None:
            return or_unknown
        return bool(removals.among(keys, removed).any())

    return [path for path in paths if may_hold(path)]


def scrub(root: Path, path: Path, removed: frozenset[str]) -> None:
    """Replace a file by its sound rows of other pictures, in damaged/. A damaged row could be anyone's, so it goes."""
    rows = None if _is_tag_shard(path) else ArrayShard.inspect(path).sound_rows  # tags can be made again
    if rows is not None:
        is_kept = ~removals.among(rows.keys, removed)
        inside = path.parent.relative_to(root)
        folder = path.parent if inside.parts[0] == FOLDER else root / FOLDER / inside
        saved = rows[is_kept].save(folder) if is_kept.any() else None
        if saved == path:
            return
    path.unlink()
    sync(path.parent)
