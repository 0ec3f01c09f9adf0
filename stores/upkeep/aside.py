"""damaged/: where `verify --repair` puts the files that it takes out of use, and how `remove` reaches into them."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from stores import removals
from stores.files import copy_file, sync
from stores.shard_folder import SUBFOLDER
from stores.shards import ArrayShard
from stores.tags import TagShard

FOLDER = "damaged"


def keep_copy(root: Path, path: Path) -> None:
    """Copy a file that is about to be replaced or taken away. An earlier one of the same name stays."""
    target = root / FOLDER / path.relative_to(root)
    names = (target.with_name(f"{target.name}.{number}") if number else target for number in count())
    copy_file(path, next(name for name in names if not name.exists()))


def move(root: Path, path: Path) -> None:
    keep_copy(root, path)  # a feature folder can be on another disk
    path.unlink()


def stray_shards(folder: Path, suffix: str) -> list[Path]:
    """Copies of shards in a feature folder that no reader opens, such as x.h5.bak and old/x.h5."""
    found = []
    for parent, _, names in os.walk(folder):
        inside = os.path.relpath(parent, folder)
        is_read = inside == "." or SUBFOLDER.fullmatch(inside)
        copies = [name for name in names if suffix in name and not name.startswith(".")]
        found += [Path(parent, name) for name in copies if not (is_read and name.endswith(suffix))]
    return sorted(found)


def shards(root: Path) -> list[Path]:
    """The files set aside that can hold features or tags."""
    folders = [folder for folder in (root / FOLDER).glob("[!.]*") if folder.name not in ("catalog", "vocabularies")]
    return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())


def holding(paths: Iterable[Path], removed: frozenset[str], or_unknown: bool) -> list[Path]:
    """The files that hold a removed picture and, with `or_unknown`, those whose keys are too damaged to tell."""
    found = []
    for path in paths:
        keys = (TagShard if TagShard.suffix in path.name else ArrayShard).keys_of(path)
        if or_unknown if keys is None else removals.among(keys, removed).any():
            found.append(path)
    return found


def scrub(root: Path, path: Path, removed: frozenset[str]) -> None:
    """Replace a file by its sound rows of other pictures. A damaged row could be anyone's, so those go too."""
    if TagShard.suffix not in path.name:  # tags can be made again
        problem, rows = ArrayShard.inspect(path)
        rows = rows if problem else ArrayShard(path).map()
        if rows is not None and (others := ~removals.among(rows.keys, removed)).any():
            inside = path.parent.relative_to(root)
            folder = path.parent if inside.parts[0] == FOLDER else root / FOLDER / inside
            if rows[others].save(folder) == path:
                return
    path.unlink()
    sync(path.parent)
