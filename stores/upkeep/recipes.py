"""Checks that a store's feature folders are the ones that store.json lists, and that none is unmounted or damaged."""

import re
from collections.abc import Collection
from pathlib import Path

from stores import manifest
from stores.errors import DamagedStore
from stores.files import names_in
from stores.store import FeatureStore

_SHARD = re.compile(r"[0-9a-f]{32}\.(h5|parquet)")


def is_dead_link(folder: Path) -> bool:
    return folder.is_symlink() and not folder.exists()


def unlisted_sets(root: Path, sets: Collection[str]) -> list[str]:
    """The names of the folders of shards that are not among `sets`."""
    others = [name for name in names_in(root, "") if name not in sets and name != "lost+found"]
    return [name for name in others if (root / name).is_dir() and names_in(root / name, _SHARD)]


def require_listed(root: Path) -> None:
    """Refuse a store with a folder of shards that store.json lacks, as nothing would check or erase those."""
    for name in unlisted_sets(root, manifest.recipes(root)):
        if name in manifest.recipes(root):  # a running `extract` has just added it
            continue
        spare = manifest.read_spare(root)
        if spare and name in spare["feature_sets"]:
            raise manifest.damage_error(root, f"has lost the feature set {name}")
        raise DamagedStore(
            f"{root / name} holds shards, and {manifest.FILE} has no such feature set. Move the folder out of the "
            f"store, or correct {root / manifest.FILE}."
        )


def require_every_shard(store: FeatureStore) -> None:
    """Refuse a store with an unlisted folder or an unreadable shard, whose rows no lookup would find."""
    require_listed(store.root)
    for name in store.recipes:
        store.feature_set(name).require_undamaged()


def absent_sets(store: FeatureStore, expected: set[str]) -> list[Path]:
    """The folders that should hold something and have no shards at all, as when their disk is not mounted."""
    empty = [name for name in store.recipes if not len(store.feature_set(name))]
    return [store.root / name for name in empty if name in expected or is_dead_link(store.root / name)]
